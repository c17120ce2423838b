# Replicas of one model. Set the image, the model and the resources.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lanner
spec:
  replicas: 2
  strategy:
    # A new pod is ready before an old one stops, so an update needs one spare GPU.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: lanner}
  template:
    metadata:
      labels: {app: lanner}
    spec:
      # Longer than the pause before SIGTERM and the draining after it, together.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lanner
          image: registry.example/lanner:latest
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --drain-seconds=120
            - --public-metrics  # the endpoint picker sends no key
          env:
            - name: LANNER_API_KEY
              valueFrom:
                secretKeyRef: {name: lanner, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: lanner, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          # The port opens once the model is downloaded and loaded, which may take 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # A device that has failed answers 503 for good, and only a restart mends it.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # After SIGTERM new requests get 503, so first let the routers learn that the pod is going.
            preStop:
              sleep: {seconds: 15}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: temporary, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}  # a shared volume here saves each pod the download
        - {name: temporary, emptyDir: {}}
---
# Spreads connections without regard to their conversations; inference-pool.yaml does better.
apiVersion: v1
kind: Service
metadata:
  name: lanner
spec:
  selector: {app: lanner}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lanner
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: lanner}
