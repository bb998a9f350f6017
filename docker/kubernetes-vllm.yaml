# A context and a generation vLLM server, each with one GPU, behind vllm-router. Replace the image with one of vLLM's
# in which kvferry and vllm-router are installed (see docs/vllm.md), and then:
#   kubectl create secret generic kvferry --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f docker/kubernetes-vllm.yaml
#   kubectl port-forward service/vllm 8000
# A ticket names the pod that issued it, so either Deployment can have more replicas.
# :: takes both IPv4 and IPv6. On nodes that were booted with ipv6.disable=1, write 0.0.0.0 in place of it and of [::].
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-context}
spec:
  selector:
    matchLabels: {app: vllm, role: context}
  template:
    metadata:
      labels: {app: vllm, role: context}
    spec:
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm-kvferry
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, "--host=::"]
          args:
            - >-
              --kv-transfer-config={"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm",
              "kv_role": "kv_producer",
              "kv_connector_extra_config": {"listen": "[::]:7400", "advertise": "$(POD_IP)"}}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: KVFERRY_SECRET_FILE, value: /run/kvferry/secret}
          ports:
            - {name: http, containerPort: 8000}
            - {name: peers, containerPort: 7400}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 180}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: secret, mountPath: /run/kvferry, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: kvferry}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: vllm-context}
spec:
  selector: {app: vllm, role: context}
  ports: [{port: 8000, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-generation}
spec:
  selector:
    matchLabels: {app: vllm, role: generation}
  template:
    metadata:
      labels: {app: vllm, role: generation}
    spec:
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm-kvferry
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct, "--host=::"]
          args:
            - >-
              --kv-transfer-config={"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm",
              "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"listen": "[::]:7400", "advertise": "$(POD_IP)"}}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: KVFERRY_SECRET_FILE, value: /run/kvferry/secret}
          ports:
            - {name: http, containerPort: 8000}
            - {name: peers, containerPort: 7400}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 180}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: secret, mountPath: /run/kvferry, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: kvferry}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: vllm-generation}
spec:
  selector: {app: vllm, role: generation}
  ports: [{port: 8000, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-router}
spec:
  selector:
    matchLabels: {app: vllm, role: router}
  template:
    metadata:
      labels: {app: vllm, role: router}
    spec:
      enableServiceLinks: false
      containers:
        - name: router
          image: vllm-kvferry
          command: [vllm-router, --vllm-pd-disaggregation, "--host=::", --port=8000]
          args: [--prefill, "http://vllm-context:8000", --decode, "http://vllm-generation:8000"]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  selector: {app: vllm, role: router}
  ports: [{port: 8000, targetPort: http}]
