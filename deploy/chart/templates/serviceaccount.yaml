apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "zsr.metadata" (list . "s3") | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
