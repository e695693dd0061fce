apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "zsr.metadata" (list . "pods") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "zsr.release" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: 8786}]
      from:
        - podSelector:
            matchLabels:
              {{- include "zsr.release" . | nindent 14 }}
    {{- /* A rule with no peers would admit everyone, so an empty list gives no rule. */}}
    {{- with .Values.networkPolicy.monitoring }}
    - ports: [{protocol: TCP, port: 8787}]
      from: {{ toJson . }}
    {{- end }}
{{- if or .Values.networkPolicy.clients .Values.operator.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "zsr.metadata" (list . "scheduler") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "zsr.component" (list . "scheduler") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - ports: [{protocol: TCP, port: 8786}]
      from: {{ toJson . }}
    {{- end }}
    {{- if .Values.operator.enabled }}
    - ports: [{protocol: TCP, port: 8787}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote .Values.operator.namespace }}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: dask-kubernetes-operator
    {{- end }}
{{- end }}
