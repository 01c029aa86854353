# Example Prometheus rules, for a scrape job named nodeagent that covers one cluster.
groups:
  - name: nodeagent
    rules:
      - alert: NodeagentNoQuorum
        expr: max(nodeagent_quorum) == 0 or max(nodeagent_leader - nodeagent_quorum) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No new job can start. `nodeagentctl status` names the voters that are missing or cannot vote.
      - alert: NodeagentNoHead
        expr: max(nodeagent_head) == 0 and max(nodeagent_quorum) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No host is head, so head jobs are not running.
      - alert: NodeagentRayHeadDown
        expr: max(nodeagent_cluster_ray_head_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Ray has no head. `nodeagentctl status` says why.
      - alert: NodeagentNoFailover
        expr: min(nodeagent_cluster_bearable_failures) == 0 or min(nodeagent_cluster_standbys) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One more failure could leave the cluster without quorum or a head.
      - alert: NodeagentNodeSilent
        expr: max by (node) (nodeagent_cluster_node_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is not answering the cluster."
      - alert: NodeagentPoolFailing
        expr: max(nodeagent_cluster_problems{code=~"pool_failing|pool_stop_failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pool cannot start or stop a host. `nodeagentctl status` quotes the command.
      - alert: NodeagentUnhealthy
        expr: up{job="nodeagent"} == 0 or nodeagent_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Run `nodeagentctl doctor` on {{ $labels.instance }}."
      - alert: NodeagentHeadFlapping
        expr: changes(max(nodeagent_head_epoch)[30m:15s]) > 3
        labels: {severity: warning}
        annotations:
          summary: The head keeps changing. `nodeagentctl events` says why.
      - alert: NodeagentGpuUnhealthy
        # An agent of the last release has only nodeagent_gpu_healthy.
        expr: >-
          nodeagent_gpu_fault == 1 or (nodeagent_gpu_healthy == 0
          unless on (instance) nodeagent_gpu_fault unless on (gpu) nodeagent_cluster_gpu_drained)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.gpu "Every GPU" }} on {{ $labels.instance }} takes no new work: {{ or $labels.code "a fault" }}.'
      - alert: NodeagentNetworkFault
        expr: nodeagent_network_fault == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes no new gang: {{ $labels.code }}."
      - alert: NodeagentResting
        expr: max by (node, gpu) (nodeagent_cluster_resting) == 1
        labels: {severity: warning}
        annotations:
          summary: "Tasks that run elsewhere fail on {{ $labels.node }}. `nodeagentctl status` says how."
      - alert: NodeagentJobStalled
        expr: max(nodeagent_cluster_jobs_stalled) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A job shows no sign of work. `nodeagentctl events` names it.
      - alert: NodeagentGpusIdle
        expr: rate(max by (owner) (nodeagent_cluster_owner_idle_gpu_seconds_total)[2h:1m]) > 4
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.owner }} has left over four GPUs idle, on average, for two hours."
      - alert: NodeagentJobsFailing
        expr: increase(max(nodeagent_cluster_job_failures_total)[30m:1m]) > 20
        labels: {severity: info}
        annotations:
          summary: Many jobs have failed. `nodeagentctl events` says whose, and why.
      - alert: NodeagentJobsRestarting
        expr: increase(max by (cause) (nodeagent_cluster_job_restarts_total{cause!="exited"})[1h:1m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Jobs keep starting again after {{ $labels.cause }}. `nodeagentctl events` names the hosts."
      - alert: NodeagentDiskLow
        expr: nodeagent_state_free_bytes < 2 * 1024 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The state folder on {{ $labels.instance }} has under 2 GiB left."
      - alert: NodeagentLedgerShortOfRoom
        expr: nodeagent_ledger_short_of_room == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The state disk of {{ $labels.instance }} is full, and new jobs are refused."
      - alert: NodeagentProblem
        expr: sum by (code) (nodeagent_cluster_problems{code!~"draining|gpu_drained|resting|node_silent|no_head"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "`nodeagentctl status` shows {{ $labels.code }}."
