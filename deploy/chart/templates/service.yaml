apiVersion: v1
kind: Service
metadata:
  {{- include "zsr.metadata" (list . "scheduler") | nindent 2 }}
spec:
  type: ClusterIP
  selector:
    {{- include "zsr.component" (list . "scheduler") | nindent 4 }}
    {{- if .Values.operator.enabled }}
    dask.org/cluster-name: {{ .Release.Name }}-{{ include "zsr.revision" . }}
    {{- end }}
  ports:
    {{- include "zsr.servicePorts" . | nindent 4 }}
