# A Ray cluster on your own Linux machines, for `rlsweep submit`. Fill in the addresses and the login.
# Each machine needs rsync and curl, and a driver for any GPU. Python 3.14 is installed for you.
# Ray listens on the machines' network and demands a token, but does not encrypt its traffic.

cluster_name: rlsweep-lab

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS_1, WORKER_ADDRESS_2]

auth:
  ssh_user: YOUR_LOGIN
  # Without a passphrase. The head gets a copy, to reach the workers, so make one for this alone.
  ssh_private_key: ~/.ssh/rlsweep

# The machines install Python and the pinned libraries. `rlsweep submit` sends your copy of rlsweep.
file_mounts:
  ~/.rlsweep/requirements.txt: ./requirements.txt

setup_commands:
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
head_setup_commands:
  # `ray down` looks for `ray` on the PATH. This goes last there, so it hides nothing of yours.
  - grep -qs .rlsweep/venv ~/.bashrc || echo 'PATH=$PATH:~/.rlsweep/venv/bin' >> ~/.bashrc

# There is no `ray stop` here, since it would end your other Ray sessions on these machines.
# Under Ray's newer autoscaler, workers from a list of addresses never join.
# Ray posts one usage report even when told not to, so that goes to a closed port.
head_start_ray_commands:
  - >-
    . ~/.rlsweep/venv/bin/activate; ulimit -n hard; here=$(echo $SSH_CONNECTION | cut -d' ' -f3);
    pgrep -u $(id -u) -f "[g]cs_server .*--gcs_server_port=6379" >/dev/null ||
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
    ray start --head --node-ip-address=$here --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    . ~/.rlsweep/venv/bin/activate; ulimit -n hard;
    pgrep -u $(id -u) -f "[r]aylet .*--gcs-address=$RAY_HEAD_IP:6379" >/dev/null ||
    ray start --address=$RAY_HEAD_IP:6379
