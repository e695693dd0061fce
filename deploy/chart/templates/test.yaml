{{- $operator := .Values.operator }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "zsr.metadata" (list . "test") | nindent 2 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  {{- include "zsr.pod" . | nindent 2 }}
  containers:
    - name: trial
      command: [python, -m, zsr_dask.cli.trial]
      args: [{{ ternary $operator.minWorkers .Values.worker.replicas $operator.enabled | quote }}]
      env:
        {{- include "zsr.env" (list . "CLIENT") | nindent 8 }}
        - name: DASK_SCHEDULER_ADDRESS
          value: tls://{{ .Release.Name }}-scheduler:8786
        {{- /* For the scheduler and then for the workers, within Helm's five minutes. */}}
        {{- if not (hasKey .Values.env "DASK_ZSR__CONNECT_TIMEOUT") }}
        - {name: DASK_ZSR__CONNECT_TIMEOUT, value: 2m}
        {{- end }}
      {{- include "zsr.container" (list . (dict "cpu" "0.5" "memory" "1Gi")) | nindent 6 }}
