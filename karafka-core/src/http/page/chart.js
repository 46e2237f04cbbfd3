// The chart of the last hour. The processes keep its samples, so it is there when the page opens.

// No line is drawn across a longer silence.
const LONGEST_GAP = 50;
const SHORT_NUMBERS = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 });

const chartedRoute = () => latest?.routes.find(route => routeKey(route) === $('charted').value);

// A round number whose half is round too.
function ceiling(value) {
  const size = 10 ** Math.floor(Math.log10(Math.max(value, 10)));
  return [1, 2, 3, 4, 6, 8, 10].map(step => step * size).find(round => round >= value);
}

function showChart({ history, routes, time: now }) {
  showOptions($('charted'), [['', 'all routes'], ...routes.map(route => [routeKey(route), routeName(route)])]);
  const [figure, charted] = [$('figure').value, chartedRoute() ? [chartedRoute()] : routes];
  const present = charted.reduce((sum, route) => sum + route[figure], 0);
  const samples = [...history.map(point => ({ at: point.time, value: point[figure] })), { at: now, value: present }];
  const [width, height, left, above, below] = [Math.max($('chart').clientWidth, 100), 130, 44, 8, 18];
  const period = [60, 120, 240, 600, 1200].find(period => period >= now - samples[0].at) ?? 3600;
  const most = ceiling(Math.max(...samples.map(sample => sample.value)));
  const x = at => (left + (width - left - 2) * (1 - (now - at) / period)).toFixed(1);
  const y = value => (above + (height - above - below) * (1 - value / most)).toFixed(1);

  const runs = [];
  samples.forEach((sample, index) => {
    if (!index || sample.at - samples[index - 1].at > LONGEST_GAP) runs.push([]);
    runs.at(-1).push(sample);
  });
  const points = run => [run[0], ...run].map(({ at, value }) => `${x(at)},${y(value)}`).join(' ');
  const area = run => `M${x(run[0].at)},${y(0)} ${points(run)} V${y(0)}Z`;
  const label = (x, y, anchor, text) => svg('text', { x, y, 'text-anchor': anchor }, text);

  patch($('chart'), [svg('svg', { width, height, role: 'img', 'aria-label': `${figure}: ${count(Math.round(present))} now` },
    [0, most / 2, most].flatMap(value => [
      svg('path', { class: 'grid', d: `M${left},${y(value)} H${width}` }),
      label(left - 6, Number(y(value)) + 4, 'end', SHORT_NUMBERS.format(value)),
    ]),
    label(left, height - 2, 'start', `${span(period)} ago`),
    label(x(now - period / 2), height - 2, 'middle', `${span(period / 2)} ago`),
    label(width, height - 2, 'end', 'now'),
    svg('path', { class: 'area', d: runs.map(area).join('') }),
    svg('path', { class: 'line', d: runs.map(run => `M${points(run)}`).join('') }))]);
}

