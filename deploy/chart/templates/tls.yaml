{{- /* Dask admits any certificate from its authority, so each release has an authority of its own. */}}
{{- $name := include "zsr.tlsSecret" . }}
{{- $host := printf "%s-scheduler" .Release.Name }}
{{- if .Values.tls.certManager }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "zsr.metadata" (list . "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "zsr.metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: {{ .Release.Name }}-ca
  secretName: {{ .Release.Name }}-ca
  duration: 87600h
  issuerRef:
    kind: Issuer
    name: {{ .Release.Name }}-self-signed
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "zsr.metadata" (list . "ca") | nindent 2 }}
spec:
  ca:
    secretName: {{ .Release.Name }}-ca
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "zsr.metadata" (list . "tls") | nindent 2 }}
spec:
  commonName: {{ $host }}
  dnsNames: [{{ $host }}]
  secretName: {{ $name }}
  duration: 8760h
  usages: [digital signature, key encipherment, server auth, client auth]
  issuerRef:
    kind: Issuer
    name: {{ .Release.Name }}-ca
{{- else if not .Values.tls.secretName }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "zsr.metadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
{{- /* An upgrade keeps the keys that running pods and users' notebooks hold. */}}
{{- with lookup "v1" "Secret" .Release.Namespace $name }}
data: {{ toJson .data }}
{{- else }}
{{- $authority := genCA (printf "%s-ca" $.Release.Name) 3650 }}
{{- $certificate := genSignedCert $host nil (list $host) 3650 $authority }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
{{- end }}
{{- end }}
