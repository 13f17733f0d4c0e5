apiVersion: v2
name: orts-worker
description: Adaptive experiments on your own Kafka
type: application
# Helm cannot read orts_worker.__version__, so a test holds these to it.
version: 0.2.0-dev
appVersion: 0.2.0-dev
