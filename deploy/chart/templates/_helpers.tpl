{{/* The labels that select a release's pods. */}}
{{- define "zsr.release" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The labels of one component's pods. Takes (list $ component). */}}
{{- define "zsr.component" -}}
{{ include "zsr.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* An object's name and labels. Takes (list $ suffix). */}}
{{- define "zsr.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "zsr.release" $ | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* Text for args or env. Kubernetes would expand $(NAME) in it, and reads $$ as $. */}}
{{- define "zsr.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{- define "zsr.tlsSecret" -}}
{{ .Values.tls.secretName | default (printf "%s-tls" .Release.Name) }}
{{- end }}

{{/* What every pod has. It ends in the list of volumes. */}}
{{- define "zsr.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
volumes:
  - name: tls
    secret:
      secretName: {{ include "zsr.tlsSecret" . | quote }}
  - name: tmp
    emptyDir: {}
{{- end }}

{{/* What every container has. Takes (list $ sizes), and ends in the list of mounts. */}}
{{- define "zsr.container" -}}
{{- $ := first . -}}
{{- $sizes := dict "cpu" (toString (last .).cpu) "memory" (last .).memory -}}
{{- $disk := dict -}}
{{- with (last .).spill }}{{ $disk = dict "ephemeral-storage" . }}{{ end -}}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
resources:
  requests: {{ toJson (merge $disk $sizes) }}
  limits: {{ toJson $sizes }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tls, mountPath: /etc/zsr/tls, readOnly: true}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{/* Dask's settings for one of its roles, and the user's variables. Takes (list $ ROLE). */}}
{{- define "zsr.env" -}}
{{- $ := first . -}}
- {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
- {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /etc/zsr/tls/ca.crt}
- {name: DASK_DISTRIBUTED__COMM__TLS__{{ last . }}__CERT, value: /etc/zsr/tls/tls.crt}
- {name: DASK_DISTRIBUTED__COMM__TLS__{{ last . }}__KEY, value: /etc/zsr/tls/tls.key}
{{- range $name, $value := $.Values.env }}
- name: {{ quote $name }}
  value: {{ include "zsr.literal" $value }}
{{- end }}
{{- end }}

{{/* The private authority of the S3 endpoint, if there is one: as a volume, and as its mount. */}}
{{- define "zsr.caVolume" -}}
{{- with .Values.s3.caConfigMap -}}
- {name: s3-ca, configMap: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
{{- end }}
{{- end }}

{{- define "zsr.caMount" -}}
{{- if .Values.s3.caConfigMap -}}
- {name: s3-ca, mountPath: /etc/zsr/s3-ca, readOnly: true}
{{- end }}
{{- end }}

{{/* How workers and jobs reach the scheduler and S3. The scheduler gets no credentials. */}}
{{- define "zsr.accessEnv" -}}
- name: DASK_SCHEDULER_ADDRESS
  value: tls://{{ .Release.Name }}-scheduler:8786
{{- range list "AWS_REGION" "AWS_DEFAULT_REGION" }}
- name: {{ . }}
  value: {{ include "zsr.literal" $.Values.s3.region }}
{{- end }}
{{- with .Values.s3.endpoint }}
- name: AWS_ENDPOINT_URL
  value: {{ include "zsr.literal" . }}
{{- end }}
{{- if .Values.s3.caConfigMap }}
{{- range list "AWS_CA_BUNDLE" "SSL_CERT_FILE" }}
- {name: {{ . }}, value: /etc/zsr/s3-ca/ca.crt}
{{- end }}
{{- end }}
{{- with $secret := .Values.s3.secretName }}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN" }}
- name: {{ . }}
  valueFrom:
    secretKeyRef:
      name: {{ quote $secret }}
      key: {{ . }}
      optional: {{ eq . "AWS_SESSION_TOKEN" }}
{{- end }}
{{- end }}
{{- end }}
