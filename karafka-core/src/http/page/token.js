// The token, without which the app may hide keys and errors. It is kept only in its two fields, the
// banner's and the dialog's, and so goes when the page does.

// What the app sends in place of a value.
const HIDDEN = '(hidden)';
const WHY_HIDDEN = {
  token_missing: 'Keys and errors are hidden. Enter the token to see them.',
  wrong_token: 'Keys and errors are hidden, because the token is wrong.',
  no_token_set: 'Keys and errors are hidden. Start the app with a token to see them here.',
};

// Without a token there is no header, which leaves the browser free to send the site's own login.
function authorization() {
  const token = $('token').value.trim();
  // `fetch` throws on some other characters, and no token has them.
  return token ? { Authorization: `Bearer ${token.replace(/[^ -~]/g, '?')}` } : {};
}

function showHidden({ hidden }) {
  $('locked').hidden = !hidden;
  $('why-hidden').textContent = WHY_HIDDEN[hidden] ?? '';
  $('unlock').hidden = hidden === 'no_token_set';
}

$('unlock').addEventListener('submit', event => {
  event.preventDefault();
  $('token').value = $('reader-token').value;
  update();
});
