apiVersion: v2
name: zsr-dask
description: A Dask cluster with mutual TLS, and jobs that train zsr-dask models from data on S3
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.28.0-0"
