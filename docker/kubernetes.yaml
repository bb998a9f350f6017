# A context and a generation server, each with one GPU. Replace the image with the one that you pushed, and then:
#   kubectl create secret generic kvferry --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f docker/kubernetes.yaml
# The API takes HTTPS, and only the probes are plain. kvferry's clients need only the secret. For curl and Prometheus:
#   kubectl exec deploy/kvferry-context -- kvferry certificate > kvferry.pem
# [::] takes both IPv4 and IPv6. On nodes that were booted with ipv6.disable=1, write 0.0.0.0 in its place.
apiVersion: v1
kind: ConfigMap
metadata: {name: kvferry}
data:
  KVFERRY_MODEL: llama-3.1-8b
  KVFERRY_REVISION: ""  # Name the weights: a built-in model says nothing of them.
  KVFERRY_MEMORY: cuda:0
  KVFERRY_CACHE_SIZE: 20GiB
  KVFERRY_SECRET_FILE: /run/kvferry/secret
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvferry-context}
spec:
  selector:
    matchLabels: {app: kvferry, role: context}
  template:
    metadata:
      labels: {app: kvferry, role: context}
    spec:
      shareProcessNamespace: true  # Lets an engine in this pod map the pool.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30  # Longer than --drain-timeout.
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: kvferry
          image: kvferry:cuda
          # Tickets name the pod itself. A Service could send a fetch to another replica.
          args: [serve, --role=context, "--listen=[::]:7400", "--advertise=$(POD_IP)", "--http=[::]:8400"]
          envFrom:
            - configMapRef: {name: kvferry}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: peers, containerPort: 7400}
            - {name: api, containerPort: 8400}
          startupProbe: {httpGet: {path: /healthz, port: api}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: api}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: api}, periodSeconds: 2}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: secret, mountPath: /run/kvferry, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: kvferry}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvferry-generation}
spec:
  selector:
    matchLabels: {app: kvferry, role: generation}
  template:
    metadata:
      labels: {app: kvferry, role: generation}
    spec:
      shareProcessNamespace: true  # Lets an engine in this pod map the pool.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30  # Longer than --drain-timeout.
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: kvferry
          image: kvferry:cuda
          # Tickets name the pod itself. A Service could send a fetch to another replica.
          args: [serve, --role=generation, "--listen=[::]:7400", "--advertise=$(POD_IP)", "--http=[::]:8400"]
          envFrom:
            - configMapRef: {name: kvferry}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: peers, containerPort: 7400}
            - {name: api, containerPort: 8400}
          startupProbe: {httpGet: {path: /healthz, port: api}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: api}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: api}, periodSeconds: 2}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: secret, mountPath: /run/kvferry, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: kvferry}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
