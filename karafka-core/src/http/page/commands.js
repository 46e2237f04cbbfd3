// The dialog through which every command goes. Rows move under the pointer as the page refreshes,
// so a button only fills it in, and nothing is sent until it is confirmed.

const OFFSET = { name: 'offset', label: 'Offset', pattern: '[0-9]+', required: true };
const SEEKING = 'The new place is committed. Messages that it passes over are never handled, '
  + 'and those it goes back over are handled again.';
const COMMANDS = {
  pause: {
    label: 'Pause',
    argument: { name: 'for', label: 'For', hint: '15m, or empty: until resumed' },
    effect: 'No job starts until the pause ends. A restart or a rebalance ends it too.',
  },
  resume: { label: 'Resume', effect: 'Ends a pause, also one that a handler asked for.' },
  retry: { label: 'Retry now', effect: 'Ends every backoff, so that failed messages run again at once.' },
  'dead-letter': {
    label: 'Dead-letter',
    argument: OFFSET,
    destructive: true,
    effect: 'This message goes to the dead letter queue, and the partition goes on without it. '
      + 'It is handled only if you replay it.',
  },
  skip: {
    label: 'Skip',
    argument: OFFSET,
    destructive: true,
    effect: 'This message is never handled, and no copy is made. This cannot be undone.',
  },
  'seek-offset': { label: 'Seek to an offset', path: 'seek', argument: OFFSET, destructive: true, effect: SEEKING },
  'seek-time': {
    label: 'Seek to a time',
    path: 'seek',
    argument: { name: 'time', label: 'Time', hint: '2026-03-01T02:30:00Z', required: true },
    destructive: true,
    effect: SEEKING,
  },
  'seek-start': {
    label: 'Seek to the start',
    path: 'seek',
    query: { to: 'start' },
    destructive: true,
    effect: 'Every message that the broker still has is handled again.',
  },
  'seek-end': {
    label: 'Seek to the end',
    path: 'seek',
    query: { to: 'end' },
    destructive: true,
    effect: 'Every message that is waiting is passed over, and never handled.',
  },
};

// What the dialog was opened for. It doesn't follow later refreshes.
let target;

function commandButton(partition, command, label = `${COMMANDS[command].label}…`) {
  return html('button', {
    'data-command': command,
    'data-topic': partition.topic,
    'data-partition': partition.partition,
    'data-group': partition.consumer_group,
    'data-offset': partition.blocker?.offset,
  }, label);
}

function openDialog(button) {
  target = { ...button.dataset };
  $('target').replaceChildren(nameOf(target), html('small', {}, ` in ${target.group}`));
  $('command').value = target.command;
  describeCommand();
  $('dialog').showModal();
  $($('token').value ? 'close' : 'token').focus();
}

function describeCommand() {
  const { label, argument, destructive, effect } = COMMANDS[$('command').value];
  $('argument-row').hidden = !argument;
  $('argument-name').textContent = argument?.label;
  Object.assign($('argument'), {
    value: argument === OFFSET ? target.offset ?? '' : '',
    placeholder: argument?.hint ?? '',
    pattern: argument?.pattern ?? '.*',
    required: Boolean(argument?.required),
  });
  Object.assign($('effect'), { textContent: effect, className: `banner ${destructive ? 'warn' : 'plain'}` });
  Object.assign($('confirm'), { textContent: label, className: destructive ? 'bad' : '', disabled: false });
  $('close').textContent = 'Cancel';
  $('outcome').textContent = '';
}

function showOutcome(tone, text) {
  Object.assign($('outcome'), { className: `banner ${tone}`, textContent: visible(text) });
}

async function sendCommand() {
  const [asked, name, value] = [target, $('command').value, $('argument').value.trim()];
  const { path = name, argument, query } = COMMANDS[name];
  const given = value && { [argument.name]: value };
  const parameters = new URLSearchParams({ ...query, ...given, consumer_group: asked.group });
  $('confirm').disabled = true;
  $('close').textContent = 'Close';
  showOutcome('plain', 'Waiting for the answer…');
  let answer;
  try {
    const url = `${BASE}partitions/${nameOf(asked)}/${path}?${parameters}`;
    answer = await (await fetch(url, { method: 'POST', headers: authorization() })).json();
  } catch (error) {
    answer = { error: `no answer (${error.message}); see whether it was carried out before you repeat it` };
  }
  if (asked !== target) return;
  showOutcome(answer.done ? 'good' : 'bad', answer.done ? `Done: ${answer.done}.` : `Failed: ${answer.error}.`);
  $('confirm').disabled = Boolean(answer.done);
  if (answer.done) $('close').focus();
}

$('command').append(...Object.entries(COMMANDS).map(([value, { label }]) => html('option', { value }, label)));
$('command').addEventListener('change', describeCommand);
$('close').addEventListener('click', () => $('dialog').close());
$('form').addEventListener('submit', event => {
  event.preventDefault();
  sendCommand();
});

