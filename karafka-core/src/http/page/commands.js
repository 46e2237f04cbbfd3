// The commands that the dialog can give: what each asks for, what it does, and where it goes.
//
// `about` is what a button was made for: a route, and maybe a partition, a key or some dead letters.

const OFFSET = { name: 'offset', label: 'Offset', required: true, value: about => about.offset };
const LENGTH = { name: 'for', label: 'For', hint: '15m, or empty: until resumed' };
const KEY = { name: 'key', label: 'Key', required: true, exact: true };

const ofPartition = name => about => `partitions/${nameOf(about)}/${name}`;
const ofTopic = name => about => `fleet/topics/${about.topic}/${name}`;
const ofEither = name => about => (about.partition == null ? ofTopic : ofPartition)(name)(about);
const lasting = () => latest.topic
  ? 'It holds in every process, across restarts and rebalances.'
  : 'It holds only in this process, until it restarts, because the app has no fleet.topic.';
const keyParameter = ({ key }) => key?.hex === undefined ? { key } : { key_hex: key.hex };

const seek = (label, rest) => ({
  label,
  menu: 'partition',
  path: ofPartition('seek'),
  isSeek: true,
  destructive: true,
  effect: () => 'You first see where it lands. Messages that it passes over are never handled, '
    + 'and those that it goes back over are handled again.',
  ...rest,
});

const COMMANDS = {
  pause: {
    label: 'Pause',
    menu: 'both',
    path: ofEither('pause'),
    parameters: keyParameter,
    fields: [LENGTH],
    effect: about => `${about.key == null ? 'No job starts' : 'No message of this key runs'} until the pause ends. ${lasting()}`,
  },
  resume: {
    label: 'Resume',
    menu: 'both',
    path: ofEither('resume'),
    parameters: keyParameter,
    effect: about => `Ends this pause${about.partition == null ? ', and no other' : ', or one that a handler asked for'}.`,
  },
  'pause-key': {
    label: 'Pause a key',
    menu: 'route',
    path: ofTopic('pause'),
    fields: [KEY, LENGTH],
    effect: () => 'No message of this key runs. On a route without parallel keys or deferral, '
      + `its partition waits at the key's next message. ${lasting()}`,
  },
  limit: {
    label: 'Set limits',
    menu: 'route',
    path: ofTopic('limit'),
    fields: [
      { name: 'concurrency', label: 'Concurrency', hint: 'jobs at once, or: default' },
      { name: 'throttle', label: 'Throttle', hint: '100/s, or: default' },
    ],
    effect: () => `Each limit is for one process. An empty one stays as it is, and “default” is the route's own. ${lasting()}`,
  },
  retry: {
    label: 'Retry now',
    menu: 'partition',
    path: ofPartition('retry'),
    effect: () => 'Ends every backoff, so that failed messages run again at once.',
  },
  'dead-letter': {
    label: 'Dead-letter',
    menu: 'partition',
    applies: about => Boolean(about.dead_letter_queue),
    path: ofPartition('dead-letter'),
    fields: [OFFSET],
    destructive: true,
    effect: about => `This message goes to ${about.dead_letter_queue}, and the partition goes on without it. `
      + 'It is handled only if you replay it.',
  },
  skip: {
    label: 'Skip',
    menu: 'partition',
    path: ofPartition('skip'),
    fields: [OFFSET],
    destructive: true,
    effect: () => 'This message is never handled, and no copy is made. This cannot be undone.',
  },
  'seek-offset': seek('Seek to an offset', { fields: [OFFSET] }),
  'seek-time': seek('Seek to a time', {
    fields: [{ name: 'time', label: 'Time', hint: '2026-03-01T02:30:00Z, or 90m ago', required: true }],
  }),
  'seek-start': seek('Seek to the start', { parameters: () => ({ to: 'start' }) }),
  'seek-end': seek('Seek to the end', { parameters: () => ({ to: 'end' }) }),
  replay: {
    label: 'Replay',
    path: ofTopic('replay'),
    parameters: about => about.choice,
    fields: [
      { name: 'rate', label: 'Per second', hint: 'empty: no limit' },
      { name: 'requeue_failed', label: 'Put one that fails again at the end of the queue, and go on', isFlag: true },
      { name: 'despite_pauses', label: 'Also replay what is paused', isFlag: true },
    ],
    destructive: true,
    effect: about => `${sentence(`the route's handler gets ${plural(about.count, 'dead letter')}, one at a time`)} `
      + `${about.choice.again ? 'Some have been replayed before. ' : ''}Later messages of their keys may have been handled already.`,
  },
  'stop-replay': {
    label: 'Stop the replay',
    path: about => `fleet/replays/${encodeURIComponent(about.replay)}/stop`,
    isForGroup: false,
    effect: () => 'It stops after the dead letter that is running. The next replay goes on from there.',
  },
};

// The commands that the dialog offers beside this one.
function menuOf(name, about) {
  if (!COMMANDS[name].menu) return [name];
  const menus = about.key == null ? ['both', about.partition == null ? 'route' : 'partition'] : ['both'];
  return Object.keys(COMMANDS).filter(other => menus.includes(COMMANDS[other].menu) && COMMANDS[other].applies?.(about) !== false);
}

function commandButton(command, about, label = `${COMMANDS[command].label}…`) {
  const attributes = { 'data-key': command, 'data-command': command, 'data-about': JSON.stringify(about) };
  return takesCommands() && html('button', attributes, label);
}

function aboutPartition({ consumer_group, topic, partition, blocker, dead_letter_queue }) {
  return { consumer_group, topic, partition, offset: blocker?.offset, dead_letter_queue };
}

function targetName({ topic, partition, key }) {
  if (key != null) return `key ${bytesText(key)} of ${topic}`;
  return partition == null ? topic : nameOf({ topic, partition });
}

