apiVersion: v1
kind: Service
metadata:
  name: {{ include "orts.name" . }}
  labels: {{- include "orts.selector" . | nindent 4 }}
spec:
  selector: {{- include "orts.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 9464, targetPort: http}
