# Routes each request by its prefix and by the replicas' load, through the Gateway API Inference
# Extension. It needs a Gateway and an endpoint picker; see docs/deploy.md.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: lanner
spec:
  selector:
    matchLabels: {app: lanner}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: lanner-epp
    port: {number: 9002}
    failureMode: FailOpen  # any replica can answer, if more slowly
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: lanner
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    # Not /metrics, which needs no key.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: lanner}
      timeouts: {request: 1h}
    # These go to any replica.
    - matches:
        - path: {type: PathPrefix, value: /api}
        - path: {type: Exact, value: /infill}
        - path: {type: Exact, value: /rerank}
        - path: {type: Exact, value: /v2/rerank}
      backendRefs:
        - {name: lanner, port: 8000}
      timeouts: {request: 1h}
    # These need no cache, and so no picker.
    - matches:
        - path: {type: Exact, value: /version}
        - path: {type: Exact, value: /}
        - path: {type: PathPrefix, value: /page}
        - path: {type: PathPrefix, value: /v1/models}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
        - path: {type: Exact, value: /tokenizer_info}
      backendRefs:
        - {name: lanner, port: 8000}
