// The dialog through which every command goes. A button only fills it in, and nothing is sent until
// it is confirmed. It doesn't follow later refreshes.

// One use of the form for one command. An answer to an earlier use is not shown.
// It has `about`, `command`, the `plan` of a seek that has been seen, and whether it `isWaiting`.
let use;

const fieldOf = ({ name }) => $(`field-${name}`);

function openDialog({ command, about }) {
  const target = JSON.parse(about);
  $('target').replaceChildren(visible(targetName(target)), faint(` in ${target.consumer_group}`));
  const menu = menuOf(command, target);
  $('command').replaceChildren(...menu.map(value => html('option', { value }, COMMANDS[value].label)));
  [$('command').value, $('command-row').hidden, $('reason').value] = [command, menu.length < 2, ''];
  chooseCommand(target);
  $('dialog').showModal();
  $($('token').value ? 'close' : 'token').focus();
}

function chooseCommand(about) {
  const command = COMMANDS[$('command').value];
  const row = ({ name, label, hint, isFlag, value }) => isFlag
    ? html('label', { class: 'check' }, html('input', { id: `field-${name}`, type: 'checkbox' }), label)
    : html('label', {}, label, html('input', { id: `field-${name}`, placeholder: hint, value: value?.(about), autocomplete: 'off' }));
  $('fields').replaceChildren(...(command.fields ?? []).map(row));
  $('effect').className = `banner ${command.destructive ? 'warn' : 'plain'}`;
  showText('effect', command.effect(about));
  begin({ about, command });
}

function begin({ about, command }) {
  use = { about, command };
  showOutcome('plain', '');
}

function showOutcome(tone, text) {
  const { command, plan, isWaiting } = use;
  const isPreview = command.isSeek && !plan;
  Object.assign($('outcome'), { className: `banner ${tone}`, textContent: visible(text) });
  $('confirm').textContent = isPreview ? 'Show where it lands' : plan ? `Seek to offset ${plan.to}` : command.label;
  $('confirm').className = command.destructive && !isPreview ? 'bad' : '';
  // A button that is `disabled` loses the focus.
  $('confirm').ariaDisabled = Boolean(isWaiting);
  $('close').textContent = text && !plan ? 'Close' : 'Cancel';
}

function fail(why, field) {
  showOutcome('bad', `Failed: ${why}.`);
  field.focus();
}

function parametersOf({ about, command, plan }) {
  const value = ({ name, isFlag, exact }) => {
    const { checked, value } = fieldOf({ name });
    return [name, isFlag ? checked || null : exact ? value : value.trim()];
  };
  const typed = Object.fromEntries((command.fields ?? []).map(value));
  const own = plan ? { offset: plan.to, from: plan.from } : { ...command.parameters?.(about), ...typed, preview: command.isSeek };
  const group = command.isForGroup === false ? null : about.consumer_group;
  return { ...own, consumer_group: group, reason: $('reason').value.trim(), by: $('by').value.trim() || 'somebody at the console' };
}

async function send() {
  const asked = use;
  const { about, command, plan } = asked;
  const missing = command.fields?.find(field => field.required && !fieldOf(field).value.trim());
  if (missing) return fail(`enter the ${missing.label.toLowerCase()}`, fieldOf(missing));
  if (tokenFlaw() || !$('token').value.trim()) return fail(tokenFlaw() ?? 'enter the token', $('token'));

  const parameters = parametersOf(asked);
  asked.isWaiting = true;
  showOutcome('plain', 'Waiting for the answer…');
  const answer = await request(command.path(about), parameters, { method: 'POST' }).then(refusal, error =>
    ({ error: `no answer came (${error.message}); see in the list of commands whether it was carried out` }));
  asked.isWaiting = false;
  load();
  if (asked !== use) return;

  asked.plan = answer.effect && !plan ? answer : null;
  if (asked.plan) {
    showOutcome('warn', `${answer.effect}.`);
    // A second Enter must not confirm what nobody has read.
    $('close').focus();
  } else if (answer.done) {
    const isWhole = answer.changed && !answer.unconfirmed.length;
    showOutcome(isWhole ? 'good' : 'warn', `${answer.changed ? 'Done' : 'Nothing to do'}: ${answer.detail}.`);
    $('close').focus();
  } else {
    const named = command.fields?.find(({ name }) => answer.error.startsWith(`${name}=`));
    const isToken = ['unauthorized', 'read_only'].includes(answer.code);
    fail(answer.error, isToken ? $('token') : named ? fieldOf(named) : $('confirm'));
  }
}

$('command').addEventListener('change', () => chooseCommand(use.about));
// A plan is for what was typed then.
$('fields').addEventListener('input', () => begin(use));
$('close').addEventListener('click', () => $('dialog').close());
$('form').addEventListener('submit', event => {
  event.preventDefault();
  if (!use.isWaiting) send();
});

