import * as React from 'react';

import { ClusterProps } from '../context';
import { amounts, count, details, plural } from '../format';
import { cancelIcon } from '../icons';
import { Snapshot } from '../snapshot';
import { IconButton, Row, Rows } from '../views/parts';
import { Section } from './section';

type Group = Snapshot['placement_groups'][number];

/** A snapshot lists only this many of a group's bundles. */
const MAX_BUNDLES = 32;

/** A group that Tune or Train made has no button, since it ends with its trial or run. */
export function GroupRow({ cluster, model, actions, group }: ClusterProps & { group: Group }) {
  const { id, name, label, state, strategy, bundles, job_id } = group;
  const title = label ?? name ?? `Group ${id.slice(0, 6)}`;
  const owners = [...cluster.notebooks, ...cluster.jobs];
  const isWaiting = state === 'waiting';
  const shapes = [...new Set(bundles.map(amounts))].join(' or ');
  const count = `${bundles.length === MAX_BUNDLES ? 'at least ' : ''}${plural(bundles.length, 'bundle')}`;
  return (
    <Row
      tone={!isWaiting ? 'good' : label ? 'quiet' : 'warning'}
      title={title}
      kind={isWaiting && !label ? 'placement group' : undefined}
      detail={details(
        `${isWaiting ? 'Needs' : 'Holds'} ${count} of ${shapes}`,
        !label && strategy,
        owners.length > 1 && owners.find(owner => job_id && owner.job_id === job_id)?.name,
      )}
      pending={model.pendingOn([cluster.id, 'group', id])}
      buttons={
        !label && (
          <IconButton
            icon={cancelIcon}
            label={`Remove ${title}`}
            onClick={() => actions.removeGroup(cluster, id, name ?? id.slice(0, 6))}
          />
        )
      }
    />
  );
}

const placed = (cluster: Snapshot) =>
  cluster.placement_groups.filter(it => it.state === 'placed' && !it.label);

function Body(props: ClusterProps) {
  return (
    <Rows>
      {placed(props.cluster).map(group => (
        <GroupRow key={group.id} {...props} group={group} />
      ))}
    </Rows>
  );
}

export const groups: Section = {
  title: 'Placement groups',
  summary: ({ cluster }) => `${count(placed(cluster).length)} placed`,
  shows: (cluster, running) => running && placed(cluster).length > 0,
  Body,
};
