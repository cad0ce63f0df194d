//! A table of coloured cells, for a terminal or as SVG.

use std::fmt::Write;

/// Each is a colour of the terminal's 256, and the same in SVG. Black text is readable on all.
const COLOURS: [(u8, &str); 8] = [
    (153, "#afd7ff"),
    (223, "#ffd7af"),
    (157, "#afffaf"),
    (218, "#ffafd7"),
    (229, "#ffffaf"),
    (183, "#d7afff"),
    (159, "#afffff"),
    (252, "#d0d0d0"),
];
const LETTER: usize = 8;
const LINE: usize = 22;

pub struct Diagram {
    pub title: String,
    /// The first row and the first column are headings.
    pub rows: Vec<Vec<Cell>>,
    pub notes: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Cell {
    pub text: String,
    pub colour: Option<u64>,
}

impl From<String> for Cell {
    fn from(text: String) -> Cell {
        Cell { text, colour: None }
    }
}

impl Cell {
    fn paint(&self) -> Option<(u8, &'static str)> {
        self.colour.map(|colour| COLOURS[colour as usize % COLOURS.len()])
    }
}

impl Diagram {
    /// In letters, with a space on each side.
    fn widths(&self) -> Vec<usize> {
        let width = |column| {
            self.rows.iter().filter_map(|row| row.get(column)).map(|it: &Cell| it.text.len()).max()
        };
        (0..).map_while(width).map(|width| width + 2).collect()
    }

    pub fn to_json(&self) -> serde_json::Value {
        let texts = |row: &Vec<Cell>| row.iter().map(|cell| cell.text.clone()).collect();
        let rows: Vec<Vec<String>> = self.rows.iter().map(texts).collect();
        serde_json::json!({ "title": self.title, "rows": rows, "notes": self.notes })
    }

    pub fn text(&self, is_coloured: bool) -> String {
        let (mut lines, widths) = (vec![self.title.clone()], self.widths());
        for row in &self.rows {
            let cells = row.iter().zip(&widths).map(|(cell, width)| {
                let text = format!(" {:1$}", cell.text, width - 1);
                match cell.paint().filter(|_| is_coloured) {
                    Some((colour, _)) => format!("\x1b[38;5;16;48;5;{colour}m{text}\x1b[0m"),
                    None => text,
                }
            });
            lines.push(cells.collect::<String>().trim_end().to_owned());
        }
        lines.extend(self.notes.iter().cloned());
        lines.join("\n") + "\n"
    }
}

pub fn svg(diagrams: &[Diagram]) -> String {
    let (mut body, mut y, mut width) = (String::new(), 0, 0);
    let mut text = |body: &mut String, x: usize, y: usize, style: &str, text: &str| {
        width = width.max(x + LETTER * (text.len() + 3));
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        let _ = writeln!(body, r#"<text x="{}" y="{}"{style}>{text}</text>"#, x + LETTER, y + 15);
    };
    for diagram in diagrams {
        y += LINE / 2;
        text(&mut body, 0, y, r#" font-weight="bold""#, &diagram.title);
        let widths = diagram.widths();
        for row in &diagram.rows {
            y += LINE;
            let mut x = 0;
            for (cell, letters) in row.iter().zip(&widths) {
                if let Some((_, fill)) = cell.paint() {
                    let (width, height) = (letters * LETTER - 1, LINE - 1);
                    let _ = writeln!(
                        body,
                        r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}"/>"#
                    );
                }
                text(&mut body, x, y, "", &cell.text);
                x += letters * LETTER;
            }
        }
        for note in &diagram.notes {
            y += LINE;
            text(&mut body, 0, y, "", note);
        }
        y += 3 * LINE / 2;
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{y}\" \
         font-family=\"monospace\" font-size=\"13\" xml:space=\"preserve\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
    )
}
