apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "orts.name" . }}
  labels: {{- include "orts.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "orts.selector" . | nindent 6 }}
