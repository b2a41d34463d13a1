"""The batch script. It holds the plan and kvferry itself, so it needs no other file."""

import shlex

from kvferry_deploy import carrier, codec
from kvferry_deploy.plan import Plan
from kvferry_deploy.store import STATE_DIR
from kvferry_deploy.supervision import supervisor

PYTHON = "KVFERRY_PYTHON"

_BODY = """\
# Submit with sbatch. The first node needs Python 3.11 or later: python3, or ${python}.
# Logs, the router's address and its API key go to the folder below, which all nodes must share.
set -euo pipefail
folder="${{{state}:-${{XDG_STATE_HOME:-$HOME/.local/state}}/kvferry}}"/{name}
mkdir -p "$folder/specs"
chmod 700 "$folder"
echo "kvferry: the deployment's folder is $folder"

cat >"$folder/plan.json" <<'END_OF_PLAN'
{plan}
END_OF_PLAN

cat >"$folder/specs/{carrier}" <<'END_OF_CODE'
{code}END_OF_CODE

exec "${{{python}:-python3}}" "$folder/specs/{carrier}" {supervisor} "$folder"
"""


def job_name(plan: Plan) -> str:
    return f"kvferry-{plan.name}"


def render(plan: Plan) -> dict[str, str]:
    return {f"{plan.name}.sbatch": batch_script(plan)}


def batch_script(plan: Plan) -> str:
    cluster = plan.cluster
    num_nodes = len(cluster.hosts or plan.hosts) + cluster.slurm.spare_nodes
    options = [
        f"--job-name={job_name(plan)}",
        f"--nodes={num_nodes}",
        *[f"--nodelist={','.join(cluster.hosts)}"] * bool(cluster.hosts),
        "--ntasks-per-node=1",
        "--dependency=singleton",  # A second job of this name would share its folder.
        "--no-kill",  # The other replicas go on when a node fails.
        "--no-requeue",
        *cluster.slurm.options,
    ]
    body = _BODY.format(
        python=PYTHON,
        state=STATE_DIR,
        name=shlex.quote(plan.name),
        plan=codec.dumps(plan),
        carrier=carrier.FILE_NAME,
        code=carrier.script(),
        supervisor=supervisor.MODULE,
    )
    return "#!/bin/bash\n" + "".join(f"#SBATCH {_quoted(option)}\n" for option in options) + body


def _quoted(option: str) -> str:
    name, _, value = option.partition("=")
    return option if shlex.quote(option) == option else f'{name}="{value}"'
