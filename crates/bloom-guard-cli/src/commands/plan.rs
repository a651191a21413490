use std::io::Write;

use bloom_guard_cli::replay::table;
use bloom_guard_filter::{ClassicSizing, Sizing};
use indicatif::{HumanBytes, HumanCount};

use super::Finding;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Plan {
    /// The keys to size for: 10M, 10_000_000 or 1e7.
    #[arg(value_parser = parse_count)]
    keys: u64,
    /// The false-positive rate: 0.1% or 0.001.
    #[arg(value_parser = parse_rate, default_value = "0.1%")]
    rate: f64,
}

impl Plan {
    pub(crate) fn run(self, out: &mut impl Write) -> anyhow::Result<Finding> {
        let Self { keys, rate } = self;
        let classic = ClassicSizing::new(keys, rate)?;
        let ours = Sizing::new(keys, rate)?;
        let bits = [classic.bits(), ours.bytes().saturating_mul(8)];
        let memory =
            |filters: u64| bits.map(|bits| HumanBytes(bits.div_ceil(8) * filters).to_string());
        let rates =
            |times: u64| [classic.rate_at(keys * times), ours.rate_at(keys * times)].map(percent);
        let rows = [
            ("bits", bits.map(|bits| HumanCount(bits).to_string())),
            ("bits per key", bits.map(|bits| format!("{:.1}", bits as f64 / keys as f64))),
            ("hashes", [classic.hashes(), ours.hashes()].map(|hashes| hashes.to_string())),
            ("memory", memory(1)),
            ("peak during a swap", memory(2)),
            ("rate when full", rates(1)),
            ("rate at 2× overfill", rates(2)),
            ("rate at 5× overfill", rates(5)),
        ];
        let title = format!("{} keys at {}", HumanCount(keys), percent(rate));
        let rows = rows.map(|(label, cells)| (label, cells.to_vec()));
        writeln!(out, "{}", table(&title, ["classic formula", "bloom-guard"], rows))?;

        let gate = Sizing::new(keys + keys / 2, rate)?.bytes();
        let rows = HumanCount(keys);
        let gate = HumanBytes(gate);
        writeln!(out, "\nA gate leaves room for half as many again: {gate} for {rows} rows.")?;
        Ok(Finding::Nothing)
    }
}

/// Three significant digits, without trailing zeros.
fn percent(rate: f64) -> String {
    let rounded: f64 = format!("{:.2e}", rate * 100.0).parse().unwrap_or(f64::NAN);
    format!("{rounded}%")
}

fn parse_count(text: &str) -> Result<u64, String> {
    let plain = text.trim().replace('_', "").to_ascii_lowercase();
    let suffixes = [('k', "e3"), ('m', "e6"), ('g', "e9"), ('b', "e9")];
    let scaled = suffixes
        .iter()
        .find_map(|(suffix, power)| Some(plain.strip_suffix(*suffix)?.to_owned() + power));
    match scaled.unwrap_or(plain).parse::<f64>() {
        Ok(count) if (1.0..=1e15).contains(&count) && count.fract() == 0.0 => Ok(count as u64),
        _ => Err("write a whole number from 1 to 1e15, as in 10M, 10_000_000 or 1e7".into()),
    }
}

pub(crate) fn parse_rate(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    match number.trim().parse::<f64>() {
        Ok(number) if (0.0..=scale).contains(&number) => Ok(number / scale),
        _ => Err("write a share from 0 to 1, as in 0.1% or 0.001".into()),
    }
}
