apiVersion: 1
providers:
  - name: orts-worker
    type: file
    options: {path: /etc/grafana/dashboards}
