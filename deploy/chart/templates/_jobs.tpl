{{/* One `zsr` command as a container. Takes (list $ command arguments). */}}
{{- define "zsr.step" -}}
{{- $ := first . -}}
{{- $operator := $.Values.operator -}}
- name: {{ index . 1 }}
  command: [zsr, --verbose, {{ index . 1 }}]
  args:
    - --workers={{ ternary $operator.minWorkers $.Values.worker.replicas $operator.enabled }}
    {{- range last . }}
    - {{ include "zsr.literal" . }}
    {{- end }}
  env:
    {{- include "zsr.env" (list $ "CLIENT") | nindent 4 }}
    {{- include "zsr.accessEnv" $ | nindent 4 }}
    {{- /* Nodes may have to start, and pull the image, before the cluster is there. */}}
    {{- if not (hasKey $.Values.env "DASK_ZSR__CONNECT_TIMEOUT") }}
    - {name: DASK_ZSR__CONNECT_TIMEOUT, value: 5m}
    {{- end }}
  {{- include "zsr.container" (list $ $.Values.job) | nindent 2 }}
    - {name: experiment, mountPath: /etc/zsr/experiment, readOnly: true}
    {{- with include "zsr.caMount" $ }}{{ nindent 4 . }}{{ end }}
{{- end }}

{{/* A Job's spec. Takes (list $ whether-to-evaluate). */}}
{{- define "zsr.jobSpec" -}}
{{- $ := first . -}}
{{- $job := $.Values.job -}}
{{- $file := "/etc/zsr/experiment/experiment.toml" -}}
{{- $output := trimSuffix "/" $job.output -}}
{{- $checkpoints := print "--checkpoint=" $output "/checkpoints" -}}
{{- $resumable := list $file "--overwrite" $checkpoints -}}
backoffLimit: 6
# A run that hangs, as when no node has room for a worker, would block every later refit.
activeDeadlineSeconds: {{ mul $job.deadlineHours 3600 }}
podFailurePolicy:
  rules:
    # A drained or preempted node is not the job's failure.
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
    # Bad input would be as bad the next time.
    - action: FailJob
      onExitCodes: {operator: In, values: [2]}
template:
  metadata:
    labels:
      {{- include "zsr.component" (list $ "job") | nindent 6 }}
    annotations:
      checksum/experiment: {{ sha256sum $job.experiment | quote }}
  spec:
    restartPolicy: Never
    serviceAccountName: {{ $.Release.Name }}-s3
    {{- include "zsr.pod" $ | nindent 4 }}
      - name: experiment
        configMap:
          name: {{ $.Release.Name }}-experiment
      {{- with include "zsr.caVolume" $ }}{{ nindent 6 . }}{{ end }}
    initContainers:
      {{- with $job.ingest }}
      {{- include "zsr.step" (list $ "ingest" (prepend . "--append")) | nindent 6 }}
      {{- end }}
      {{- include "zsr.step" (list $ "doctor" (list $file (ternary "--assess" $checkpoints $job.assess) (print "--output=" $output))) | nindent 6 }}
      {{- if and (last .) (not $job.assess) }}
      {{- $predictions := print "--predictions=" $output "/predictions.zarr" }}
      {{- include "zsr.step" (list $ "evaluate" (append $resumable $predictions)) | nindent 6 }}
      {{- end }}
    containers:
      {{- if $job.assess }}
      {{- include "zsr.step" (list $ "assess" (list $file $output)) | nindent 6 }}
      {{- else }}
      {{- include "zsr.step" (list $ "fit" (append $resumable (print $output "/model.zsr"))) | nindent 6 }}
      {{- end }}
{{- end }}

{{/* A Job cannot be changed, so a changed one gets a new name. */}}
{{- define "zsr.jobSuffix" -}}
train-{{ include "zsr.jobSpec" (list . .Values.job.evaluate) | sha256sum | trunc 8 }}
{{- end }}
