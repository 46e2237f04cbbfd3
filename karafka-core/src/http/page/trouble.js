// What each state means, and the cards that say why a partition is held up and what to do.

const giveUp = ({ dead_letter_queue }) => !takesCommands() ? 'give up on it with a command'
  : dead_letter_queue ? 'press Dead-letter, which keeps a copy' : 'press Skip, which keeps no copy';

// Worst first.
const STATES = {
  no_owner: {
    meaning: 'No process that reports has it.',
    advice: () => 'If its owner has died, the group gives it to another after the session timeout. '
      + 'Otherwise start a process, or look for one that runs without fleet.topic.',
  },
  two_owners: {
    meaning: 'Two processes say that they have it, so messages may be handled twice.',
    advice: () => 'One has lost touch with the group, or both are assigned it by hand. If that lasts, restart one.',
  },
  hung: { meaning: 'A handler call has outlasted hung_after, so liveness fails.' },
  stuck: { meaning: 'A message will not get through until somebody acts.' },
  stalled: {
    meaning: 'It cannot fetch messages, for a reason other than its handler.',
    advice: () => 'Check the brokers, the network and the permissions. It goes on by itself once the cause is gone.',
  },
  retrying: {
    meaning: 'A message waits for its next attempt.',
    advice: partition => `Fix the cause, and it goes on by itself. If only this message is at fault, ${giveUp(partition)}.`,
  },
  waiting_for_memory: {
    meaning: 'Other partitions hold the whole memory budget.',
    advice: () => 'Free those that hold the most memory, or raise memory_budget.',
  },
  paused: {
    meaning: 'A handler or an operator paused it.',
    advice: ({ pause, blocker }) => !pause && blocker && !blocker.next_retry && !blocker.attempts
      ? 'If its key is paused, resume that in the list of pauses.' : 'Resume it, unless that is wanted.',
  },
  held: { meaning: 'A filter holds it.' },
  waiting: {
    meaning: 'A message waits on purpose.',
    advice: ({ trouble }) => trouble === 'paused' && 'Other keys go on. Resume this one in the list of pauses.',
  },
  positioning: { meaning: 'It is finding where to start, or where a seek leads.' },
  leaving: { meaning: 'It is finishing, for a rebalance or a stop.' },
  working: { tone: 'good', meaning: 'It is handling messages.' },
  idle: { meaning: 'Nothing is waiting.' },
  quiet: { meaning: 'It has finished, and the app is quiet or stopping.' },
};

const stateOf = partition => STATES[partition.state] ?? { meaning: '' };
const toneOf = partition => ({ bad: 'bad', warn: 'warn', paused: 'warn' })[partition.trouble] ?? stateOf(partition).tone ?? 'plain';
const stateBadge = partition => badge(toneOf(partition), words(partition.state));
const partitionKey = partition => `${nameOf(partition)} ${partition.consumer_group}`;
const inGroup = ({ consumer_group }) => latest.groups.length > 1 && faint(` in ${consumer_group}`);

function pauseText({ by, reason, time, until }) {
  const who = by === HIDDEN ? '' : ` by ${by}`;
  const end = until ? `for ${span(until - latest.time)} more, until ${clock(until)}` : 'until it is resumed';
  return `${span(latest.time - time)} ago${who}, ${end}${reason && reason !== HIDDEN ? `: ${reason}` : ''}`;
}

function blockerFacts(blocker) {
  const age = span(latest.time - blocker.since);
  const history = blocker.attempts ? `${plural(blocker.attempts, 'failed attempt')} in ${age}` : `for ${age}`;
  const next = blocker.next_retry == null ? '' : `, the next in ${span(blocker.next_retry - latest.time)}`;
  const key = blocker.key == null ? [] : [', key ', html('code', {}, blocker.key)];
  return ['offset ', html('b', {}, blocker.offset), ...key, `, lane ${blocker.lane} · ${history}${next}`];
}

function adviceFor(partition) {
  const remedy = partition.blocker?.remedy;
  if (partition.state === 'paused' || !remedy) return stateOf(partition).advice?.(partition);
  if (remedy === HIDDEN) return 'Read the error and its remedy, with the token or in the log.';
  return sentence(remedy) + (partition.state === 'stuck' && takesCommands() ? ` To give up on it, ${giveUp(partition)}.` : '');
}

function quickCommands(partition, pause) {
  const about = aboutPartition(partition);
  if (pause) return [commandButton('resume', { ...about, topic: pause.topic, partition: pause.partition })];
  if (partition.state === 'paused') return [commandButton('resume', about)];
  if (!partition.blocker || partition.state === 'hung') return [];
  return ['retry', partition.dead_letter_queue && 'dead-letter', 'skip'].map(name => name && commandButton(name, about));
}

// The error and its remedy come first, so that a phone shows them without scrolling.
function card(partition) {
  const { blocker, owners, last_owner } = partition;
  const pause = latest.pauses.find(({ id }) => id === partition.pause);
  const behind = partition.lag_seconds ? `, the oldest from ${span(partition.lag_seconds)} ago` : '';
  const full = partition.memory_full ? '; its share of memory is full, so no more are read' : '';
  return html('article', { 'data-key': partitionKey(partition), class: `panel card ${toneOf(partition)}` },
    html('div', { class: 'heading' },
      html('h3', {}, nameOf(partition), inGroup(partition)),
      stateBadge(partition),
      html('span', { class: 'faint minor' }, stateOf(partition).meaning)),
    html('div', { class: 'buttons' }, quickCommands(partition, pause)),
    html('dl', { class: 'facts' }, facts([
      ['Error', blocker?.error && quote(blocker.error)],
      ['Kafka', partition.error && quote(partition.error)],
      ['Paused', pause && pauseText(pause)],
      ['What to do', adviceFor(partition)],
      ['Message', blocker && blockerFacts(blocker)],
      ['Remaining', partition.remaining && plural(partition.remaining, 'message') + behind + full],
      ['Owner', latest.topic && (owners.join(' and ') || last_owner && `it was ${last_owner}`)],
      ['Dead letters', blocker && partition.dead_letter_queue && `go to ${partition.dead_letter_queue}`],
    ])));
}

function outageBanner(route) {
  const { since, error, recovering, next_probe } = route.outage;
  const probe = next_probe == null ? '' : ` The next probe is in ${span(next_probe - latest.time)}.`;
  const where = latest.topic ? `, in ${route.processes_in_outage} of ${route.processes} processes` : '';
  return html('p', { 'data-key': `outage ${routeKey(route)}`, class: 'banner warn' },
    html('b', {}, `The route ${route.route} has had an outage for ${span(latest.time - since)}${where}.`),
    recovering ? ' Calls succeed again, and are ramping up.' : ` No call has succeeded since.${probe}`,
    quote(error));
}

// The cards follow the filter, which is how any partition's card is reached.
function showTrouble({ routes, trouble, shared_error, matching_troubled, troubled }) {
  const outages = routes.filter(route => route.outage);
  const [rest, hidden] = [matching_troubled - trouble.length, troubled - matching_troubled];
  patch($('trouble'), [
    ...outages.map(outageBanner),
    !outages.length && shared_error && html('p', { 'data-key': 'shared', class: 'banner warn' },
      html('b', {}, `${count(shared_error.partitions)} partitions have the same error, so look for a cause that they share:`),
      quote(shared_error.error)),
    ...trouble.map(card),
    rest > 0 && html('p', { 'data-key': 'rest', class: 'faint' },
      `And ${count(rest)} more among the partitions below. Click a name there for its details.`),
    hidden > 0 && html('p', { 'data-key': 'hidden', class: 'faint' },
      `The filter hides ${plural(hidden, 'partition')} in trouble. `, html('button', { id: 'clear' }, 'Clear it')),
  ]);
}

