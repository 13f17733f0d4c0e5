apiVersion: v2
name: orts-worker
description: Adaptive experiments on your own Kafka
type: application
version: 0.1.0
appVersion: 0.1.0
