# Your own build of docker/Dockerfile, such as registry.example.com/tokenmill:cuda.
image: ""
imagePullSecrets: []
model: HuggingFaceTB/SmolLM2-360M-Instruct
# More flags, such as [--max-model-len, 8192].
args: []
# More variables, as in a pod's spec. HF_TOKEN goes here.
env: []

# Give one of these: a Secret whose entry `keys` has a key on each line, or keys for the chart to put in a Secret.
existingSecret: ""
apiKeys: []

replicas: 2
# For each pod: 1 with the CUDA image, 0 with the CPU image.
gpus: 1
# With no GPU, set limits.cpu and limits.memory: threads and the KV cache follow them.
resources:
  requests: {cpu: 2, memory: 8Gi}
nodeSelector: {}
tolerations: []

# A ReadWriteMany claim keeps models and compiled kernels between pods. Without one, each pod downloads the model.
cacheClaim: ""

# A pod that is told to go serves on for this long, until load balancers have stopped sending it requests.
pauseSeconds: 10
# Then its open requests have this long to finish.
drainSeconds: 120

# Needs an adapter that gives Prometheus's metrics to Kubernetes, such as prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  waitingPerPod: 4
  # An empty queue alone would remove pods that are full.
  runningPerPod: 64
