//! What a file's first lines show: what divides its columns, whether it has a header, and which
//! column has the paths or ids. A plain list is a table of one column.

use anyhow::Context;
use uuid::Uuid;

use super::{
    Flag, Input,
    log::{METHODS, Request, STATUSES},
};

/// The likeliest to be meant comes first, since a price may hold a comma.
const DELIMITERS: [char; 4] = ['\t', '|', ';', ','];
/// These give a header away even above a column of text.
const USUAL_NAMES: [&str; 8] = ["id", "uuid", "key", "slug", "name", "username", "path", "url"];

/// The one that most lines have, unless the file is a list whose values happen to hold it.
pub(super) fn delimiter(lines: &[&str], is_surely_table: bool) -> Option<char> {
    let has = |line: &str, char| line.split('"').step_by(2).any(|part| part.contains(char));
    let count = |char: &char| lines.iter().filter(|line| has(line, *char)).count();
    let delimiter = DELIMITERS.into_iter().rev().max_by_key(count)?;
    let first = lines.iter().find(|line| has(line, delimiter))?;
    let first_cell = first.split(delimiter).next()?.trim();
    let is_list = match delimiter {
        _ if count(&delimiter) * 2 < lines.len() => true,
        // As in `auth0|5f7c`.
        '|' => is_text(first_cell) && !first.split('|').any(is_usual_name),
        // As in `/products?ids=1,2`.
        ',' | ';' if is_path(first_cell) => {
            first_cell.contains('?') || count(&delimiter) < lines.len()
        }
        _ => false,
    };
    (is_surely_table || !is_list).then_some(delimiter)
}

/// The index of the row that names the columns. Only titles of one cell may come before it.
pub(super) fn header(rows: &[&[String]], input: &Input) -> Option<usize> {
    let titles = rows.iter().position(|row| row.len() > 1).unwrap_or(0);
    let (first, rest) = rows[titles..].split_first()?;
    let is_all_text = |row: &[String]| row.iter().all(|cell| is_text(cell));
    let is_name = |cell: &String| {
        is_usual_name(cell)
            || input.column.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(cell))
    };
    let is_above_data = rest.iter().filter(|row| is_all_text(row)).count() * 2 < rest.len();
    (is_all_text(first) && (is_above_data || first.iter().any(is_name))).then_some(titles)
}

/// Where a row's fields are.
#[derive(Default)]
pub(super) struct Columns {
    pub count: usize,
    pub wanted: usize,
    pub method: Option<usize>,
    pub status: Option<usize>,
    /// True if every id is a whole number, so that a data frame's `7.0` stands for 7.
    pub are_whole: bool,
    /// If false, a word among the numbers, uuids or paths is something else, such as a total.
    pub has_text: bool,
}

impl Columns {
    /// `names` is empty if there is no header.
    pub(super) fn find(
        names: &[String],
        rows: &[&[String]],
        input: &Input,
    ) -> anyhow::Result<Self> {
        let widest = rows.iter().map(|row| row.len()).max().unwrap_or(1);
        let count = if names.is_empty() { widest } else { names.len() };
        let cells = |column: usize| {
            rows.iter().filter_map(move |row| row.get(column)).filter(|cell| !cell.is_empty())
        };
        let named = |wanted: &[&str]| {
            wanted
                .iter()
                .find_map(|name| names.iter().position(|own| own.eq_ignore_ascii_case(name)))
        };
        let has_paths = |column: &usize| cells(*column).next().is_some_and(|cell| is_path(cell));
        let paths: Vec<_> =
            (0..count).filter(has_paths).filter(|_| input.flag == Flag::Recorded).collect();
        let id_names = names.iter().filter(|name| name.to_lowercase().ends_with("id")).count();
        let wanted = match (&input.column, &paths[..], named(&["id"])) {
            (Some(column), ..) => named(&[column])
                .or_else(|| column.parse::<usize>().ok()?.checked_sub(1).filter(|at| *at < count)),
            _ if count == 1 => Some(0),
            // With no header, what follows a path may be a part of it.
            (None, &[paths], None) if paths > 0 || !names.is_empty() => Some(paths),
            (None, [], Some(id)) if id_names == 1 => Some(id),
            _ => None,
        };
        let describe = |column: usize| {
            let name = names.get(column).map_or(String::new(), |name| format!(" {name:?}"));
            let example: String =
                cells(column).take(1).flat_map(|cell| cell.chars()).take(30).collect();
            format!("{}{name} (as in {example:?})", column + 1)
        };
        let wanted = wanted.with_context(|| {
            let all = (0..count.min(30)).map(describe).collect::<Vec<_>>().join(", ");
            let flag = if input.flag == Flag::Real { "--real-column" } else { "--recorded-column" };
            match &input.column {
                Some(column) => format!("it has no column {column:?}. Its columns are {all}"),
                None => format!(
                    "it has several columns: {all}. Fix: pick one with {flag} NAME|NUMBER. If each \
                     line is one path, put it in quotes"
                ),
            }
        })?;
        let is_whole = |cell: &String| without_zero_fraction(cell).parse::<i64>().is_ok();
        let are_whole = cells(wanted).all(is_whole);
        let has_text =
            cells(wanted).filter(|cell| is_text(cell)).count() * 2 >= cells(wanted).count();
        Ok(Self {
            count,
            wanted,
            method: named(&METHODS),
            status: named(&STATUSES),
            are_whole,
            has_text,
        })
    }
}

/// Past 15 digits a float has lost some, so such a cell stays as it is.
pub(super) fn without_zero_fraction(cell: &str) -> &str {
    let whole = cell.strip_suffix(".0").or(cell.strip_suffix(".00"));
    whole.filter(|whole| whole.len() <= 15).unwrap_or(cell)
}

fn is_usual_name(cell: &str) -> bool {
    let last_word = cell.trim().rsplit(['_', ' ']).next().unwrap_or_default();
    USUAL_NAMES.iter().any(|name| last_word.eq_ignore_ascii_case(name))
}

fn is_path(cell: &str) -> bool {
    Request::parse(cell).is_ok()
}

pub(super) fn is_text(cell: &str) -> bool {
    let is_number =
        cell.ends_with(|last: char| last.is_ascii_digit()) && cell.parse::<f64>().is_ok();
    !is_number && !is_path(cell) && Uuid::parse_str(cell).is_err()
}
