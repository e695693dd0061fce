{{- /* What the schema cannot say, or could not say clearly. */}}
{{- $job := .Values.job }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "The release's name must begin with a letter and have at most 40 letters, digits and hyphens." }}
{{- end }}
{{- if not .Values.image.repository }}
{{- fail "Set image.repository to where you pushed the image built from deploy/Dockerfile." }}
{{- end }}
{{- if and .Values.tls.secretName .Values.tls.certManager }}
{{- fail "Set tls.secretName or tls.certManager, not both." }}
{{- end }}
{{- if gt (int .Values.operator.minWorkers) (int .Values.operator.maxWorkers) }}
{{- fail "operator.minWorkers must not be more than operator.maxWorkers." }}
{{- end }}
{{- if or (hasKey .Values.env "AWS_SECRET_ACCESS_KEY") (hasKey .Values.env "AWS_SESSION_TOKEN") }}
{{- fail "Anyone who can list pods can read env. Put S3 keys in a Secret, and name it in s3.secretName." }}
{{- end }}
{{- if $job.experiment }}
{{- if not $job.output }}
{{- fail "Set job.output to the s3:// folder for the model and the checkpoints." }}
{{- end }}
{{- if not (regexMatch "(?i)store[\"']?\\s*=\\s*[\"']+s3://" $job.experiment) }}
{{- fail "job.experiment must be the text of an experiment whose store is an s3:// URL. Pass the file with --set-file job.experiment=FILE." }}
{{- end }}
{{- else if or $job.schedule $job.ingest $job.output $job.assess }}
{{- fail "The job has no experiment. Pass one with --set-file job.experiment=FILE." }}
{{- end }}
