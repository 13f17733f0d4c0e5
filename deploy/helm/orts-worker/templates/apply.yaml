{{- if .Values.experiments }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "orts.name" . }}-apply
  labels: {{- include "orts.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    # The last job stays, so that its log shows what was changed or refused.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "orts.labels" . | nindent 8 }}
    spec:
      {{- include "orts.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: apply
          args: [apply, /etc/orts/config/experiments.yaml]
          {{- include "orts.container" . | nindent 10 }}
{{- end }}
