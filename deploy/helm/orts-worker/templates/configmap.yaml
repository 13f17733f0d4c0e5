apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "orts.name" . }}
  labels: {{- include "orts.labels" . | nindent 4 }}
data: {{ merge (dict "experiments.yaml" .Values.experiments) .Values.mappings | toJson }}
