cluster_name: lab
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ada
max_workers: 2
docker:
  image: example/trainer:1.10
  container_name: trainer
  pull_before_run: false
  run_options:
    - --gpus all
    - -v /data:/data
    - -e API_TOKEN=hunter2
initialization_commands:
  - mkdir -p /data
setup_commands:
  - pip install -r "requirements.txt"
head_start_ray_commands:
  - ray stop
  - ray start --head --port=7000 --num-cpus=4
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:7000
nodeagent:
  standbys:
    - 192.0.2.12
  drain_timeout: 5m
