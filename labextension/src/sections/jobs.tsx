import * as React from 'react';

import { ClusterProps } from '../context';
import { count, details, duration } from '../format';
import { cancelIcon, logIcon } from '../icons';
import { isActive, Job } from '../snapshot';
import { LookButtons } from '../views/look-buttons';
import { IconButton, Prose, Row, Rows, Tone } from '../views/parts';
import { Section } from './section';

const TONES: Record<string, Tone> = {
  failed: 'error',
  interrupted: 'warning',
  unreadable: 'warning',
  cancelled: 'quiet',
};

function timing({ started_at, ended_at, state }: Job, now: number): string {
  if (ended_at !== null) {
    return details(
      started_at !== null && `Ran ${duration(ended_at - started_at)}`,
      `ended ${duration(now - ended_at)} ago`,
    );
  }
  return started_at !== null && state === 'running' ? `Started ${duration(now - started_at)} ago` : '';
}

function Body(props: ClusterProps) {
  const { cluster, model, actions } = props;
  return (
    <Rows>
      {cluster.jobs.map(job => (
        <Row
          key={job.id}
          tone={isActive(job) ? 'busy' : job.notice ? 'warning' : (TONES[job.state] ?? 'good')}
          title={job.name}
          aside={job.state}
          detail={timing(job, model.api.now())}
          pending={model.pendingOn([cluster.id, 'job', job.id])}
          buttons={
            <>
              {job.state === 'running' && <LookButtons {...props} what={job.name} name={job.name} />}
              <IconButton
                icon={logIcon}
                label={`Show the log of ${job.name}`}
                onClick={() => actions.openJobLog(cluster, job)}
              />
              {isActive(job) && (
                <IconButton
                  icon={cancelIcon}
                  label={`Cancel ${job.name}`}
                  onClick={() => actions.cancelJob(cluster, job)}
                />
              )}
            </>
          }
        >
          {job.error && <div className="raylab-detail raylab-fault">{job.error}</div>}
          {job.notice && (
            <div className="raylab-detail">
              <Prose text={`${job.notice} ${job.fix ?? ''}`} />
            </div>
          )}
          {job.state === 'interrupted' && (
            <div className="raylab-detail">
              <code>%ray_jobs resume {job.name}</code> runs it again.
            </div>
          )}
        </Row>
      ))}
    </Rows>
  );
}

export const jobs: Section = {
  title: 'Jobs',
  summary: ({ cluster }) => {
    const active = cluster.jobs.filter(isActive).length;
    const left = cluster.jobs.flatMap(job => job.left_alone ?? []).length;
    return details(active > 0 && `${count(active)} running`, left > 0 && `${count(left)} left alone`);
  },
  shows: cluster => cluster.jobs.length > 0,
  Body,
};
