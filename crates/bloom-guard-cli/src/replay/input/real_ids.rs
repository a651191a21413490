//! The ids that `--real` names.

use std::slice;

use anyhow::{Context, bail, ensure};

use super::{
    Flag, Input,
    rows::{Row, Rows},
};
use crate::replay::{BadLines, Ids, ids::Shape};

const MAX_LISTED: usize = 10_000_000;

impl Ids {
    /// Reads `FIRST..LAST`, or else the file of that name.
    pub fn parse(text: &str, column: Option<String>) -> anyhow::Result<Self> {
        let ends = text.split_once("..").map(|(first, last)| {
            [first, last.trim_start_matches('=')]
                .map(|end| end.trim().replace('_', "").parse::<i64>())
        });
        if let Some([Ok(first), Ok(last)]) = ends {
            ensure!(first <= last, "the range {text} is empty");
            return Ok(Self::Range(first..=last));
        }
        let input = Input::new(text, column, Flag::Real);
        Self::read(&input).context("--real is no range like 1..1000, and no list of ids")
    }

    fn read(input: &Input) -> anyhow::Result<Self> {
        let mut rows = Rows::open(input)?;
        let mut ids = Vec::new();
        let mut skipped = BadLines::default();
        while let Some(row) = rows.next()? {
            match row {
                Row::Id(id) => ids.push(id),
                Row::Request(_) => bail!("{input} is a log. Fix: pass it as --recorded"),
                Row::Blank(line) => skipped.add(line),
                Row::Bad(line) => bail!("{input} has {line}"),
            }
            ensure!(
                ids.len() <= MAX_LISTED,
                "{input} has more than {MAX_LISTED} ids; a sample will do"
            );
        }
        skipped.note().into_iter().for_each(|note| eprintln!("{input}: {note}."));
        // A total or a mangled number would pass for an id, and then for a false 404.
        let is_text = |id: &&String| matches!(Shape::of(slice::from_ref(id)), Shape::Text);
        if let Some(odd) = ids.iter().find(is_text) {
            ensure!(
                ids.iter().filter(is_text).count() * 2 > ids.len(),
                "{input} has {odd:?}, which is not like most of its ids. Fix: remove that line"
            );
        }
        ensure!(!ids.is_empty(), "{input} has no ids");
        ids.sort_unstable();
        Ok(Self::List(ids.into()))
    }
}
