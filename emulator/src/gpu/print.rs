//! The device's `printf`.

use tilesim_isa::gpu::Reg;

use super::step::Step;
use crate::Fault;
use crate::printed::append;

impl Step<'_, '_> {
    pub(super) fn print(&mut self, format: &str, arguments: &[Reg]) -> Result<(), Fault> {
        for lane in self.lanes() {
            let text = render(format, arguments.iter().map(|&reg| self.registers.get(reg, lane)));
            let text =
                text.ok_or_else(|| Fault::unsupported(format!("the `printf` format {format:?}")))?;
            append(self.printed, &text);
        }
        Ok(())
    }
}

/// Knows the conversions that Mosaic emits, which have no width or precision.
fn render(format: &str, mut arguments: impl Iterator<Item = u64>) -> Option<String> {
    let (mut text, mut rest) = (String::new(), format);
    while let Some((before, after)) = rest.split_once('%') {
        let conversion = after.trim_start_matches('l');
        let is_long = conversion.len() < after.len();
        let mut integer =
            || arguments.next().map(|bits| if is_long { bits } else { bits as u32 as u64 });
        text.push_str(before);
        // A sign that starts no conversion is printed as it stands.
        let letter = after.trim_start_matches(|c: char| c.is_ascii_digit() || " +-#.".contains(c));
        if !after.starts_with('%') && !letter.starts_with(char::is_alphabetic) {
            text.push('%');
            rest = after;
            continue;
        }
        text.push_str(&match conversion.chars().next()? {
            '%' => "%".to_owned(),
            'd' | 'i' if is_long => (integer()? as i64).to_string(),
            'd' | 'i' => (integer()? as i32).to_string(),
            'u' => integer()?.to_string(),
            'x' => format!("{:x}", integer()?),
            'f' => format!("{:.6}", f64::from_bits(arguments.next()?)).to_lowercase(),
            _ => return None,
        });
        rest = &conversion[1..];
    }
    Some(text + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_as_c_does() {
        let arguments = [u32::MAX.into(), u64::MAX, 255, 1.5f64.to_bits(), f64::NAN.to_bits()];
        let text = render("%d %llu %x%% %f %f\n", arguments.into_iter());
        assert_eq!(text.unwrap(), "-1 18446744073709551615 ff% 1.500000 nan\n");
        assert_eq!(render("x % 2\n", [].into_iter()).unwrap(), "x % 2\n");
        assert_eq!(render("%5d", [1].into_iter()), None);
    }
}
