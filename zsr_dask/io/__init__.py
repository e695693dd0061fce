"""Files in and out: the store, ingest, gridded weather and predictions."""
