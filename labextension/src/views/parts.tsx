/** The small pieces that every section is made of. */

import { LabIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { count } from '../format';

export type Tone = 'good' | 'busy' | 'warning' | 'error' | 'resting' | 'quiet' | 'faint';

export const Icon = ({ icon }: { icon: LabIcon }) => <icon.react tag="span" className="raylab-icon" />;

export const Dot = ({ tone }: { tone: Tone }) => <span className={`raylab-dot raylab-${tone}`} />;

export const Note = ({ children }: { children: React.ReactNode }) => (
  <p className="raylab-note">{children}</p>
);

export function IconButton(props: { icon: LabIcon; label: string; onClick: () => unknown }) {
  const { icon, label, onClick } = props;
  return (
    <button className="raylab-icon-button" title={label} aria-label={label} onClick={() => void onClick()}>
      <Icon icon={icon} />
    </button>
  );
}

interface ButtonProps {
  label: string;
  primary?: boolean;
  disabled?: boolean;
  /** The action that is under way, which takes the place of the label. */
  pending?: string | null;
  onClick: () => unknown;
}

export function Button(props: ButtonProps) {
  return (
    <button
      className={`raylab-button${props.primary ? ' raylab-primary' : ''}`}
      disabled={props.disabled || Boolean(props.pending)}
      onClick={() => void props.onClick()}
    >
      {props.pending ? `${props.pending}…` : props.label}
    </button>
  );
}

const CODE =
  /(`[^`]+`|%%?ray_[a-z]+(?: (?:adapt|add|errors|export|forget|history|import|list|logs|rebuild|remove|restore|resume|save|scale|undo|wait)\b)?(?: --[a-z-]+(?: \d+\w*)?)*|--[a-z][a-z-]+|\bray(?:\.\w+)+\(\)|\b[a-z_]+=\d+(?:\.\d+)?)/;

/** A sentence whose `quoted` parts, magics, calls and options are set as code. */
export function Prose({ text }: { text: string }) {
  const parts = text.split(CODE);
  return (
    <>
      {parts.map((part, index) => (index % 2 ? <code key={index}>{part.replaceAll('`', '')}</code> : part))}
    </>
  );
}

/** An error's first line as a sentence, and the rest, usually the end of a log, as it was written. */
export function Explanation({ text }: { text: string }) {
  const [first = '', ...rest] = text.trim().split('\n');
  return (
    <div className="raylab-explanation">
      <p>
        <Prose text={first} />
      </p>
      {rest.length > 0 && <pre tabIndex={0}>{rest.join('\n').replace(/^\n+/, '')}</pre>}
    </div>
  );
}

export function Callout(props: { tone: Tone; icon: LabIcon; children: React.ReactNode }) {
  return (
    <div className={`raylab-callout raylab-${props.tone}`}>
      <Icon icon={props.icon} />
      <div>{props.children}</div>
    </div>
  );
}

interface RowProps {
  tone: Tone;
  title: string;
  /** A fainter word after the title, which gives way to it when the row is narrow. */
  kind?: string;
  badge?: string;
  aside?: string;
  detail?: string;
  buttons?: React.ReactNode;
  /** The action that is under way, from `model.pendingOn`. It takes the place of `aside` and `buttons`. */
  pending?: string | null;
  onOpen?: () => unknown;
  children?: React.ReactNode;
}

export function Row(props: RowProps) {
  const { tone, title, kind, badge, aside, detail, buttons, pending, onOpen, children } = props;
  return (
    <li className="raylab-row" aria-busy={Boolean(pending)}>
      <div className="raylab-row-head">
        <Dot tone={pending ? 'busy' : tone} />
        {onOpen ? (
          <button
            className="raylab-row-title raylab-link"
            title={`Open ${title}`}
            onClick={() => void onOpen()}
          >
            {title}
          </button>
        ) : (
          <span className="raylab-row-title" title={title}>
            {title}
          </span>
        )}
        {kind && (
          <span className="raylab-row-kind" title={kind}>
            {kind}
          </span>
        )}
        {badge && <span className="raylab-badge">{badge}</span>}
        <span className="raylab-aside">{pending ? `${pending}…` : aside}</span>
        {!pending && buttons}
      </div>
      {detail && <Details text={detail} />}
      {children}
    </li>
  );
}

/** A line from `details`, which breaks between its parts, so that a figure stays with its unit. */
function Details({ text }: { text: string }) {
  const parts = text.split(' · ');
  return (
    <div className="raylab-detail">
      {parts.map((part, index) => (
        <React.Fragment key={index}>
          {index > 0 && ' '}
          <span className="raylab-part">{index < parts.length - 1 ? `${part} ·` : part}</span>
        </React.Fragment>
      ))}
    </div>
  );
}

/** A list that shows its first rows, and the rest on request. */
export function Rows({ first = 8, children }: { first?: number; children: React.ReactNode }) {
  const [all, setAll] = React.useState(false);
  const rows = React.Children.toArray(children);
  return (
    <>
      <ul className="raylab-rows">{all ? rows : rows.slice(0, first)}</ul>
      {rows.length > first && (
        <button className="raylab-link raylab-more" aria-expanded={all} onClick={() => setAll(!all)}>
          {all ? 'Show fewer' : `Show ${count(rows.length - first)} more`}
        </button>
      )}
    </>
  );
}

/** A thin bar of coloured parts, each a share of `total`. */
export function Bar({ total, parts }: { total: number; parts: [Tone, number][] }) {
  return (
    <div className="raylab-bar" aria-hidden>
      {parts.map(
        ([tone, value]) =>
          value > 0 && (
            <span key={tone} className={`raylab-${tone}`} style={{ width: `${(100 * value) / total}%` }} />
          ),
      )}
    </div>
  );
}
