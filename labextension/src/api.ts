/** The server extension's routes, and what each way of failing means for the user. */

import { PageConfig, URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

import { Picture, Views } from './inspection';
import { SavedHistory, SavedVariables } from './saved';
import { Crash, LogFile, Snapshot } from './snapshot';

export class ApiError extends Error {
  constructor(
    readonly title: string,
    message: string,
  ) {
    super(message);
  }
}

/** Whose Python environment a cluster starts in: a running kernel's, or else a kernel spec's. */
export interface KernelChoice {
  kernel_id?: string;
  kernel_name?: string;
}

/** A fixed number of workers, or the bounds within which a pool follows the waiting work. */
export type PoolSize = { count: number } | { minimum: number; maximum: number };

export type Query = Record<string, string | number>;

/** What an action did, in words. */
export interface Outcome {
  message: string;
}

export interface CancelledTasks {
  cancelled: number;
  unfinished: number;
  /** The ids of the actors that are in a call that Ray cannot cancel. */
  busy_actors: string[];
}

const READ_TIMEOUT_MS = 20_000;

export class Api {
  /** How far the server's clock is ahead of the browser's. Ages are measured on the server's. */
  private skewS = 0;

  constructor(private settings: ServerConnection.ISettings) {}

  now(): number {
    return Date.now() / 1000 + this.skewS;
  }

  clusters(watch?: { id: string; since: number }): Promise<Snapshot[]> {
    return this.get(['clusters'], watch ? { watch: watch.id, since: watch.since } : {});
  }

  crashes(): Promise<Crash[]> {
    return this.get(['crashes']);
  }

  variables(kernelId: string): Promise<SavedVariables> {
    return this.get(['kernels', kernelId, 'variables']);
  }

  history(kernelId: string, variable: string): Promise<SavedHistory> {
    return this.get(['kernels', kernelId, 'history'], { variable });
  }

  logs(id: string): Promise<LogFile[]> {
    return this.get(['clusters', id, 'logs']);
  }

  async log(id: string, name: string, lines: number): Promise<string> {
    return (await this.get<{ text: string }>(['clusters', id, 'log'], { name, lines })).text;
  }

  async jobLog(id: string, job: string, lines: number): Promise<string> {
    return (await this.get<{ text: string }>(['clusters', id, 'jobs', job, 'log'], { lines })).text;
  }

  async trialLog(id: string, experiment: string, trial: string, lines: number): Promise<string> {
    const path = ['clusters', id, 'trials', trial, 'log'];
    return (await this.get<{ text: string }>(path, { experiment, lines })).text;
  }

  inspect<Name extends keyof Views>(id: string, view: Name): Promise<Views[Name]> {
    return this.get(['clusters', id, 'inspect', view]);
  }

  /** HTML with no scripts, in which the server has escaped every name. */
  async picture(id: string, view: Picture, options: Query): Promise<string> {
    const path = ['clusters', id, 'inspect', view];
    return (await this.get<{ html: string }>(path, { ...options, format: 'html' })).html;
  }

  perfettoTrace(id: string): Promise<object> {
    return this.get(['clusters', id, 'inspect', 'timeline'], { format: 'perfetto' });
  }

  start(name: string | undefined, kernel: KernelChoice): Promise<{ id: string }> {
    return this.post(['clusters'], { name, ...kernel });
  }

  stop(id: string): Promise<Outcome> {
    return this.post(['clusters', id, 'stop'], { force: true });
  }

  restart(id: string): Promise<unknown> {
    return this.post(['clusters', id, 'restart']);
  }

  killActor(id: string, actorId: string): Promise<Outcome> {
    return this.post(['clusters', id, 'actors', actorId, 'kill']);
  }

  removeGroup(id: string, groupId: string): Promise<unknown> {
    return this.post(['clusters', id, 'placement-groups', groupId, 'remove']);
  }

  async cancelTasks(id: string, jobId: string): Promise<CancelledTasks> {
    const path = ['clusters', id, 'tasks', 'cancel'];
    // A Jupyter server that has not been restarted since an upgrade gives only `cancelled`.
    const answer = await this.post<Partial<CancelledTasks>>(path, { job_id: jobId });
    return { cancelled: 0, unfinished: 0, busy_actors: [], ...answer };
  }

  endKept(id: string, jobId: string): Promise<Outcome> {
    return this.post(['clusters', id, 'kept', jobId, 'end']);
  }

  endTrainRun(id: string, runId: string): Promise<unknown> {
    return this.post(['clusters', id, 'train-runs', runId, 'end']);
  }

  cancelJob(id: string, job: string): Promise<Outcome> {
    return this.post(['clusters', id, 'jobs', job, 'cancel']);
  }

  scalePool(id: string, pool: string, size: PoolSize): Promise<unknown> {
    return this.post(['clusters', id, 'workers', pool, 'scale'], size);
  }

  removeWorkers(id: string, poolOrWorker: string): Promise<Outcome> {
    return this.post(['clusters', id, 'workers', poolOrWorker, 'remove']);
  }

  private get<T>(path: string[], query: Query = {}): Promise<T> {
    return this.request(path, URLExt.objectToQueryString(query), {
      signal: AbortSignal.timeout(READ_TIMEOUT_MS),
    });
  }

  private post<T>(path: string[], body: object = {}): Promise<T> {
    return this.request(path, '', { method: 'POST', body: JSON.stringify(body) });
  }

  private async request<T>(path: string[], query: string, init: RequestInit): Promise<T> {
    const url = URLExt.join(this.settings.baseUrl, 'ray-notebook/api', ...path.map(encodeURIComponent));
    const response = await ServerConnection.makeRequest(url + query, init, this.settings).catch(() => {
      throw new ApiError(
        'Jupyter is not answering',
        'Check that the Jupyter server is running. Ray does not depend on it, and this view returns by itself.',
      );
    });
    const body: unknown = await response.json().catch(() => null);
    if (!response.ok || body === null) {
      throw explain(response.status, body as { message?: string } | null);
    }
    // The header counts whole seconds, so a small difference is noise.
    const skewS = (Date.parse(response.headers.get('Date') ?? '') - Date.now()) / 1000;
    this.skewS = Math.abs(skewS) > 3 ? skewS : 0;
    return body as T;
  }
}

function explain(status: number, body: { message?: string } | null): ApiError {
  if (status === 401 || status === 403 || status === 200) {
    return new ApiError(
      'Jupyter refused the request',
      'Your login has expired, or does not allow this. Reload the page to log in again.',
    );
  }
  if (status === 503 || (status === 424 && PageConfig.getOption('hubPrefix'))) {
    return new ApiError('The Jupyter server has stopped', 'Start it again, then reload this page.');
  }
  if (status === 404 && !body?.message) {
    return new ApiError(
      'The server extension is not running',
      'Restart Jupyter if you have just installed or upgraded ray-notebook. Otherwise run ' +
        '`jupyter server extension enable ray_notebook` where Jupyter is installed, and then restart it.',
    );
  }
  return new ApiError(
    'The server reported a problem',
    body?.message ?? `It answered with status ${status}. The Jupyter server's log has the cause.`,
  );
}
