//! The table of results, in Markdown.

use crate::meter::Outcome;
use crate::workloads::Workload;

pub(crate) const HEADER: &str = "| Workload | Contender | Messages/s | Ratio | CPU per message, ns | Peak resident, MiB |\n\
    |---|---|--:|--:|--:|--:|\n";

/// A median, with the lowest and the highest.
struct Spread(f64, f64, f64);

impl Spread {
    fn of(outcomes: &[Outcome], figure: impl Fn(&Outcome) -> f64) -> Self {
        let mut figures: Vec<_> = outcomes.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        let last = figures.len() - 1;
        Self(figures[last / 2].midpoint(figures[last.div_ceil(2)]), figures[0], figures[last])
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({}–{})", rounded(self.0), rounded(self.1), rounded(self.2))
    }
}

/// Three significant digits, since the noise is larger than the fourth.
fn rounded(figure: f64) -> String {
    let (scaled, unit) = match figure {
        1e6.. => (figure / 1e6, "M"),
        1e4.. => (figure / 1e3, "k"),
        _ => return format!("{figure:.0}"),
    };
    let decimals = usize::from(scaled < 100.0) + usize::from(scaled < 10.0);
    format!("{scaled:.decimals$}{unit}")
}

pub(crate) fn rows(workload: &Workload, outcomes: &[Vec<Outcome>]) -> String {
    let base = Spread::of(&outcomes[0], Outcome::rate).0;
    let row = |(entrant, outcomes): (&crate::workloads::Entrant, &Vec<Outcome>)| {
        let [rate, cpu, resident] =
            [Outcome::rate, Outcome::cpu_nanos_each, Outcome::resident_mebibytes].map(|of| Spread::of(outcomes, of));
        format!("| {} | {} | {rate} | {:.2} | {cpu} | {resident} |\n", workload.name, entrant.name, rate.0 / base)
    };
    workload.entrants.iter().zip(outcomes).map(row).collect()
}
