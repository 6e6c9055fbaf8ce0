/**
 * The types of the server's JSON. A figure that could not be measured is null.
 *
 * ray_notebook/monitor/snapshot.py describes each field, and tests/monitor/test_sidebar_types.py fails if
 * `Snapshot` or `LogFile` differs from its dataclass.
 */

export type Amounts = Record<string, number>;
export type Resources = Record<string, { total: number; used: number }>;
export type Series = (number | null)[];

export interface History {
  times: number[];
  series: Record<string, Series>;
}

export interface Gpu {
  index: number;
  name: string;
  load: number | null;
  memory_used: number | null;
  memory_total: number | null;
  holders: { pid: number; name: string; memory: number | null }[];
  reserved: number | null;
}

export interface Usage {
  cpu_used: number | null;
  cpu_total: number | null;
  memory_used: number | null;
  memory_total: number | null;
  memory_kernels: number | null;
  store_used: number | null;
  store_total: number | null;
  spilled: number | null;
  disk_free: number | null;
  disk_total: number | null;
  gpus: Gpu[];
}

export interface Node {
  id: string;
  hostname: string;
  address: string;
  alive: boolean;
  head: boolean;
  resources: Resources;
  death_cause: string | null;
}

export interface Actor {
  id: string;
  class_name: string;
  state: 'waiting' | 'alive' | 'restarting' | 'dead';
  name: string | null;
  job_id: string | null;
  node_id: string | null;
  pid: number | null;
  resources: Amounts;
  restarts: number;
  death_cause: string | null;
  label?: string | null;
}

export interface TaskGroup {
  name: string;
  running: number;
  waiting: number;
  finished: number;
  failed: number;
  cancelled?: number;
  label?: string | null;
}

export interface Finding {
  kind: string;
  severity: 'info' | 'warning' | 'error';
  message: string;
  fix: string;
  job_ids: string[];
}

export interface Notebook {
  name: string;
  state: 'attached' | 'crashed' | 'closed';
  path: string | null;
  kernel_id: string | null;
  pid: number | null;
  job_id: string | null;
  memory: number | null;
  checkpoint: {
    saved_at: number;
    cell: number | null;
    variables: number;
    size: number;
    not_saved: string[];
  } | null;
  death_cause: string | null;
  died_at: number | null;
}

export interface Job {
  id: string;
  name: string;
  state: string;
  job_id: string | null;
  submitted_at: number | null;
  started_at: number | null;
  ended_at: number | null;
  error: string | null;
  left_alone?: string[];
  notice: string | null;
  fix: string | null;
}

export type WorkerState = 'queued' | 'starting' | 'joined' | 'draining' | 'failed' | 'left';

export interface Worker {
  id: string;
  pool: string;
  state: WorkerState;
  since: number;
  job_id: string | null;
  host: string | null;
  node_id: string | null;
  reason: string | null;
  cause: string | null;
  ends_at: number | null;
  usage: Usage | null;
}

export interface Pool {
  name: string;
  backend: string;
  target: number;
  minimum: number | null;
  maximum: number | null;
  resources: Amounts;
  counts: Partial<Record<WorkerState, number>>;
  halted: boolean;
  notice: string | null;
  usage: Usage | null;
}

export type TrialState = 'running' | 'pending' | 'paused' | 'finished' | 'failed' | 'interrupted';

export interface Trial {
  id: string;
  state: TrialState;
  iterations: number;
  value: number | null;
  config: string;
  node_id: string | null;
  pid: number | null;
  error: string | null;
}

export interface Experiment {
  name: string;
  job_id: string | null;
  state: 'running' | 'finished' | 'interrupted' | 'failed';
  path: string | null;
  resumed: boolean;
  elapsed_s: number;
  counts: Partial<Record<TrialState, number>>;
  planned: number | null;
  slots: number | null;
  slots_used: number;
  resources: Amounts;
  metric: string | null;
  mode: 'min' | 'max' | null;
  best: { elapsed_s: number; value: number; trial_id: string }[];
  trials: Trial[];
}

export interface Gateway {
  name: string;
  job_id: string | null;
  state: 'waiting' | 'sampling' | 'idle' | 'stopped';
  ports: number;
  addresses: string[];
  clients: number;
  steps: number;
  steps_per_s: number | null;
  batch_size: number | null;
  policy_lag: number | null;
  mean_return: number | null;
  returns: Series;
  episodes: number;
  episodes_dropped: number;
  notice: string | null;
}

export interface TrainRun {
  id: string;
  name: string;
  state: 'starting' | 'running' | 'restarting' | 'finished' | 'failed' | 'interrupted';
  job_id: string | null;
  notebook: string | null;
  kernel_id: string | null;
  path: string | null;
  resumed: boolean;
  started_at: number | null;
  ended_at: number | null;
  num_workers: number;
  resources: Amounts;
  workers: { rank: number; node_id: string | null; pid: number | null }[];
  reports: { number: number; elapsed_s: number; metrics: Record<string, number | null> }[];
  checkpoint: { path: string; saved_at: number } | null;
  error: string | null;
}

export interface KeptWork {
  job_id: string;
  name: string;
  died_at: number;
  path: string | null;
  kernel_id: string | null;
  running_tasks: number;
  train_runs: number;
  actors: number;
  placement_groups: number;
  resources: Amounts;
  ends_at: number | null;
}

export interface Snapshot {
  id: string;
  name: string;
  state: 'starting' | 'running' | 'restarting' | 'stopped' | 'failed';
  schema: number;
  host: string;
  /** Whether it is on the Jupyter server's own host. Homes are often shared between hosts. */
  local: boolean;
  python: string;
  address: string | null;
  supervisor_pid: number | null;
  external: boolean;
  dashboard_url: string | null;
  started_at: number | null;
  sampled_at: number | null;
  restarts: number;
  error: string | null;
  notices: string[];
  resources: Resources;
  usage: Usage;
  nodes: Node[];
  actors: Actor[];
  actor_counts: Amounts;
  tasks: { running: number; waiting: number; by_name: TaskGroup[]; by_name_age_s: number | null };
  waiting: {
    kind: 'task' | 'actor';
    count: number;
    resources: Amounts;
    name: string | null;
    label?: string | null;
    job_ids?: string[];
  }[];
  placement_groups: {
    id: string;
    state: 'waiting' | 'placed';
    strategy: string;
    bundles: Amounts[];
    name: string | null;
    job_id: string | null;
    label?: string | null;
  }[];
  notebooks: Notebook[];
  jobs: Job[];
  /** Missing if the cluster's environment has an older ray-notebook. */
  pools?: Pool[];
  workers?: Worker[];
  experiments?: Experiment[];
  gateways?: Gateway[];
  train_runs?: TrainRun[];
  kept?: KeptWork[];
  findings: Finding[];
  history: History | null;
}

export interface Crash {
  run: string;
  kernel_id: string | null;
  /** The notebook's path under Jupyter's root folder. */
  notebook: string | null;
  message: string;
  time: number;
  variables: number;
  /** The `%ray_start` line with the kernel's cluster and options. Release 0.1 did not record them. */
  start_line: string | null;
}

export interface LogFile {
  name: string;
  label: string;
  size: number;
  modified_at: number;
}

/** Whether the cluster has a supervisor that we can talk to. */
export const isUp = (cluster: Snapshot): boolean =>
  cluster.local && cluster.state !== 'stopped' && cluster.state !== 'failed';

/** A failed cluster may still have processes, as when only its supervisor has died. */
export const isStoppable = (cluster: Snapshot): boolean => cluster.local && cluster.state !== 'stopped';

export const isActive = (job: Job): boolean => job.state === 'starting' || job.state === 'running';

export const isTraining = (run: TrainRun): boolean =>
  run.state === 'starting' || run.state === 'running' || run.state === 'restarting';

export const attachedTo = (cluster: Snapshot): Notebook[] =>
  cluster.notebooks.filter(notebook => notebook.state === 'attached');

export const problemsOf = (cluster: Snapshot): Finding[] =>
  cluster.findings.filter(finding => finding.severity !== 'info');
