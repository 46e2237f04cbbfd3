# A consumer with the default settings. Make its Secret first:
#   kubectl create secret generic shop --from-literal=http-token="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app: shop }
  strategy:
    # An old pod goes only once a new one has joined the group.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: shop }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # More than shutdown_timeout, 25 s, so that the last commit is made.
      terminationGracePeriodSeconds: 35
      containers:
        - name: shop
          image: example.com/shop:1.0.0
          # No shell around it, or SIGTERM wouldn't reach it.
          command: [shop, server, --http, "0.0.0.0:8080"]
          ports:
            - { name: http, containerPort: 8080 }
          env:
            - name: KARAFKA_BROKERS
              value: kafka:9092
            # For commands, and for reading keys and errors. Probes and scrapes need no token.
            - name: KARAFKA_HTTP_TOKEN
              valueFrom:
                secretKeyRef: { name: shop, key: http-token }
          # Two minutes for whatever main() does before the port opens.
          startupProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 2
            timeoutSeconds: 7
            failureThreshold: 60
          # A probe takes up to 5 s when a listener is slow.
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 10
            timeoutSeconds: 7
            failureThreshold: 3
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 10
            timeoutSeconds: 7
          # 20 + 3 × 256 (memory_budget) + 4 × 3 (brokers) × 2 (fetch.max.bytes) × 4 (compression)
          # + 6 × 2 = 896 MiB. The rest is for the handlers and the producer.
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 1Gi }
