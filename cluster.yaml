# An autoscaled Ray cluster on AWS for `rlsweep submit`: a small head, and spot workers from zero.
# Start it with `ray up --no-config-cache cluster.yaml`.
# Before the first time, make the head's role and the firewall, once for each account:
#
#   aws cloudformation deploy --region us-west-2 --stack-name rlsweep \
#     --template-file ./ray_experiments/cluster/templates/aws-account.yaml \
#     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides SshFrom=YOUR_ADDRESS/32
#
# A new account may be allowed fewer spot CPUs than one worker has: see docs/clusters.md.
# The head runs, and is billed, until `ray down`, which also deletes its disk.

cluster_name: rlsweep  # The head's role covers names that start with this.
max_workers: 8
upscaling_speed: 8.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # Terminate: a stopped machine's disk is still billed.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It only hands out trials and stores their results.
    node_config:
      InstanceType: m7i.large
      # Every node type needs this line. Without it, Ray makes a firewall that is open to the world.
      LaunchTemplate: {LaunchTemplateName: rlsweep, Version: $Latest}
      IamInstanceProfile: {Name: rlsweep-head}
      ImageId: &ubuntu resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 60, VolumeType: gp3, Encrypted: true}}
  worker:
    min_workers: 0
    max_workers: 8
    resources: {}  # Ray looks up the instance type's CPUs.
    node_config:
      InstanceType: c7i.4xlarge  # 16 CPUs, which the account's spot quota must allow
      LaunchTemplate: {LaunchTemplateName: rlsweep, Version: $Latest}
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *ubuntu
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 30, VolumeType: gp3, Encrypted: true}}
  gpu_worker:
    min_workers: 0
    max_workers: 0  # Raise this for studies that ask for GPUs.
    resources: {}
    node_config:
      InstanceType: g6.xlarge  # 4 CPUs and one NVIDIA L4
      LaunchTemplate: {LaunchTemplateName: rlsweep, Version: $Latest}
      InstanceMarketOptions: {MarketType: spot}
      # Ubuntu with NVIDIA's driver, which the plain image lacks.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 120, VolumeType: gp3, Encrypted: true}}

# The machines install Python and the pinned libraries. `rlsweep submit` sends your copy of rlsweep.
file_mounts:
  ~/.rlsweep/requirements.txt: ./requirements.txt

setup_commands:
  - cloud-init status --wait >/dev/null || true
  - >-
    test -x ~/.rlsweep/bin/uv || curl -fsSL https://astral.sh/uv/0.14.1/install.sh |
    UV_UNMANAGED_INSTALL=$HOME/.rlsweep/bin sh
  # Ray needs the same Python build on every node. One release of uv always downloads the same.
  - >-
    ~/.rlsweep/venv/bin/python --version 2>&1 | grep -qF "Python 3.14." ||
    UV_PYTHON_INSTALL_DIR=$HOME/.rlsweep/python
    ~/.rlsweep/bin/uv venv -q --clear --seed --managed-python --python 3.14 ~/.rlsweep/venv
  # `auto` selects the PyTorch build for the node's GPU driver, or the CPU build if there is none.
  - >-
    ~/.rlsweep/bin/uv pip install -q --python ~/.rlsweep/venv --torch-backend auto
    -r ~/.rlsweep/requirements.txt
  - grep -qs .rlsweep/venv ~/.bashrc || echo 'PATH=~/.rlsweep/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []

# Ray posts one usage report even when told not to, so that goes to a closed port.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
