{{- if .Values.podMonitor.enabled }}
{{- if not .Values.networkPolicy.monitoring }}
{{- fail "The network policy would keep Prometheus out. Name its pods in networkPolicy.monitoring." }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "zsr.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "zsr.release" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: http-dashboard, path: /metrics}
{{- end }}
