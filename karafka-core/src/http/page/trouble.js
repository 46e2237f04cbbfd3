// What each state means, and the cards that say why a partition is held up and what to do.

// Worst first.
const STATES = {
  hung: { tone: 'bad', meaning: 'A handler call has outlasted hung_after, so liveness fails.' },
  stuck: { tone: 'bad', meaning: 'A message will not get through until somebody acts.' },
  stalled: {
    tone: 'bad',
    meaning: 'It cannot fetch messages, for a reason other than its handler.',
    advice: 'Check the brokers, the network and the permissions. It goes on by itself once the cause is gone.',
  },
  retrying: {
    tone: 'warn',
    meaning: 'A message waits for its next attempt.',
    advice: 'Fix the cause, and it goes on by itself. If only this message is at fault, give up on it.',
  },
  waiting_for_memory: {
    tone: 'warn',
    meaning: 'Other partitions hold the whole memory budget.',
    advice: 'Free those that hold the most memory, or raise memory_budget.',
  },
  paused: { tone: 'warn', meaning: 'A handler or an operator paused it.', advice: 'Resume it, unless that is wanted.' },
  held: { tone: 'plain', meaning: 'A filter holds it.' },
  waiting: { tone: 'plain', meaning: 'A message waits for a time that its handler has chosen.' },
  positioning: { tone: 'plain', meaning: 'It is finding where to start, or where a seek leads.' },
  leaving: { tone: 'plain', meaning: 'It is finishing, for a rebalance or a stop.' },
  working: { tone: 'good', meaning: 'It is handling messages.' },
  idle: { tone: 'plain', meaning: 'Nothing is waiting.' },
  quiet: { tone: 'plain', meaning: 'It has finished, and the app is quiet or stopping.' },
};
const STATE_ORDER = Object.keys(STATES);
const MOST_CARDS = 3;

const stateOf = partition => STATES[partition.state] ?? { tone: 'plain', meaning: '' };
const toneOf = partition => partition.error && stateOf(partition).tone !== 'bad' ? 'warn' : stateOf(partition).tone;
const isTroubled = partition => ['bad', 'warn'].includes(toneOf(partition));
const severity = partition => STATE_ORDER.indexOf(partition.state) + (isTroubled(partition) ? 0 : STATE_ORDER.length);
const stateBadge = partition => badge(toneOf(partition), words(partition.state));

function blockerFacts(blocker) {
  const history = blocker.attempts
    ? `${plural(blocker.attempts, 'failed attempt')} in ${span(blocker.age_seconds)}`
    : `for ${span(blocker.age_seconds)}`;
  const next = blocker.next_retry_seconds == null ? '' : `, the next in ${span(blocker.next_retry_seconds)}`;
  const key = blocker.key == null ? [] : [', key ', html('code', {}, blocker.key)];
  return ['offset ', html('b', {}, blocker.offset), ...key, `, lane ${blocker.lane} · ${history}${next}`];
}

function adviceFor(partition) {
  const remedy = partition.blocker?.remedy;
  if (partition.state === 'paused' || !remedy) return stateOf(partition).advice;
  if (remedy === HIDDEN) return 'Read the error and its remedy, with the token or in the log.';
  return `${remedy[0].toUpperCase()}${remedy.slice(1)}.`;
}

function quickCommands(partition) {
  if (partition.state === 'paused') return ['resume'];
  if (!partition.blocker || partition.state === 'hung') return [];
  return partition.dead_letter_queue ? ['retry', 'dead-letter', 'skip'] : ['retry', 'skip'];
}

function card(partition, view) {
  const { blocker } = partition;
  const behind = partition.lag_seconds ? `, the oldest from ${span(partition.lag_seconds)} ago` : '';
  const full = partition.memory_full ? '; its share of memory is full, so no more are read' : '';
  const facts = [
    ['Message', blocker && blockerFacts(blocker)],
    ['Error', blocker?.error && quote(blocker.error)],
    ['Kafka', partition.error && quote(partition.error)],
    ['Waiting', partition.remaining && plural(partition.remaining, 'message') + behind + full],
    ['Dead letters', blocker && partition.dead_letter_queue && `go to ${partition.dead_letter_queue}`],
    ['What to do', adviceFor(partition)],
  ].filter(([, fact]) => fact);
  const buttons = view.commands ? quickCommands(partition).map(command => commandButton(partition, command)) : [];
  return html('article', { class: `panel card ${toneOf(partition)}` },
    html('div', { class: 'heading' },
      html('h3', {}, nameOf(partition), view.severalGroups && html('small', {}, ` in ${partition.consumer_group}`)),
      stateBadge(partition),
      html('span', { class: 'faint' }, stateOf(partition).meaning),
      html('div', { class: 'buttons' }, buttons)),
    html('dl', {}, facts.flatMap(([name, fact]) => [html('dt', {}, name), html('dd', {}, fact)])));
}

// One error on many partitions points at what they share, and not at their messages.
function commonError(troubled) {
  const errors = new Map();
  for (const error of troubled.map(partition => partition.blocker?.error ?? partition.error).filter(Boolean)) {
    if (error !== HIDDEN) errors.set(error, (errors.get(error) ?? 0) + 1);
  }
  const [error, times] = [...errors].sort((one, other) => other[1] - one[1])[0] ?? [];
  return times > MOST_CARDS && html('p', { class: 'banner warn' },
    html('b', {}, `${count(times)} partitions have the same error, so look for a cause that they share:`),
    quote(error));
}

function outageBanner({ route, age_seconds, error, recovering, next_probe_seconds }) {
  const probe = next_probe_seconds == null ? '' : ` The next is in ${span(next_probe_seconds)}.`;
  return html('p', { class: 'banner warn' },
    html('b', {}, `The route ${route} has had an outage for ${span(age_seconds)}.`),
    recovering ? ' Calls succeed again, and are ramping up.' : ` Only probes run, and they spend no attempts.${probe}`,
    quote(error));
}

// The cards follow the filter, which is how any partition's card is reached.
function showTrouble(view, matching) {
  const troubled = matching.filter(isTroubled)
    .sort((one, other) => severity(one) - severity(other) || byName(one, other));
  const rest = troubled.length - MOST_CARDS;
  const hidden = view.partitions.filter(isTroubled).length - troubled.length;
  patch($('trouble'), [
    ...view.outages.map(outageBanner),
    !view.outages.length && commonError(troubled),
    ...troubled.slice(0, MOST_CARDS).map(partition => card(partition, view)),
    rest > 0 && html('p', { class: 'faint' }, `And ${count(rest)} more in the table. Click a name for its details.`),
    hidden > 0 && html('p', { class: 'faint' }, `The filter hides ${plural(hidden, 'partition')} in trouble. `,
      html('button', { id: 'clear' }, 'Clear it')),
  ].filter(Boolean));
}

