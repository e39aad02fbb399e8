# Treadle as a RayService. See docs/cluster.md. It has not been run on Kubernetes.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: treadle
spec:
  upgradeStrategy:
    type: None # a second cluster could not share the store's volume
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: treadle
        import_path: treadle.cluster:application
        args:
          command: >-
            HuggingFaceTB/SmolLM3-3B --data-folder /store
            --replicas 2 --max-replicas 8 --replica-cpus 4 --replica-gpus 1
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # no model runs here
      template:
        metadata:
          labels: {app: treadle}
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: head
              image: &image treadle:ray
              env: &env
                - name: RAY_USAGE_STATS_ENABLED
                  value: "0"
                - name: TREADLE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: treadle, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: 4, memory: 8Gi}
              volumeMounts:
                - {name: store, mountPath: /store}
          volumes:
            - name: store
              persistentVolumeClaim: {claimName: treadle-store}
    workerGroupSpecs:
      - groupName: models
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: {app: treadle}
          spec:
            terminationGracePeriodSeconds: 60
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: 4, memory: 24Gi, nvidia.com/gpu: 1}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: treadle-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
# Ray's own ports run code for anyone who reaches them, and the API key covers only the server's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: treadle
spec:
  podSelector:
    matchLabels: {app: treadle}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - from:
        - podSelector:
            matchLabels: {app: treadle}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
