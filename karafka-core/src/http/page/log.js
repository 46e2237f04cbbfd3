// What has happened lately: commands, dead letters and errors.

// How long after its expiry an order may still be answered.
const LAST_ANSWER = 15;

function answerOf({ answer, order }) {
  if (answer) return [badge({ done: 'good', unchanged: 'plain' }[answer.code] ?? 'bad', words(answer.code)), ' ', answer.text];
  if (order && latest.time > order.expires + LAST_ANSWER) return [badge('bad', 'expired'), ` ${order.process} never answered`];
  return badge('plain', 'no answer yet');
}

function showCommands({ commands, hidden }) {
  showTable($('log'), [
    { title: 'Command', class: 'title', cell: command => command.text },
    { title: 'For', class: 'wraps', cell: command => [targetName(command), inGroup(command)] },
    { title: 'When', cell: command => ago(command.time, latest.time) },
    { title: 'By', class: 'key', cell: command => command.by },
    { title: 'Reason', class: 'wraps', cell: command => command.reason },
    { title: 'Answer', class: 'prose', cell: answerOf },
  ], commands, command => command.id, hidden ? 'The list is shown only with a token.' : 'None has been given.');
}

function showRecentLetters({ recent_dead_letters: letters }) {
  $('recent-letters-panel').hidden = !letters.length;
  showTable($('recent-letters'), [
    { title: 'Message', class: 'title', cell: letter => [messageName(letter), inGroup(letter)] },
    { title: 'When', cell: messageTime },
    { title: 'Went to', cell: letter => letter.dead_letter_queue },
    { title: 'Error', class: 'prose', cell: letter => letter.error && quote(letter.error) },
  ], letters, letter => `${partitionKey(letter)} ${letter.offset} ${letter.time}`);
}

function showErrors({ recent_errors, hidden }) {
  const where = error => !error.topic ? error.consumer_group ?? '–' : [
    nameOf(error), error.offset != null && ` at ${error.offset}`, inGroup(error),
    error.partitions > 1 && html('div', {}, faint(`and ${plural(error.partitions - 1, 'more partition')}`)),
  ];
  const times = error => html('span', { title: `first seen ${span(latest.time - error.first_seen)} ago` }, count(error.count));
  showTable($('errors'), [
    { title: 'Where', class: 'title', cell: where },
    { title: 'Last seen', cell: error => ago(error.last_seen, latest.time) },
    { title: 'Kind', cell: error => error.kind },
    number('Times', null, times),
    { title: 'Error', class: 'prose', cell: error => [quote(error.error), !hidden && faint(error.consequence)] },
  ], recent_errors, error => [error.kind, error.consumer_group, error.topic, error.first_seen].join(), 'There are none.');
}

