//! The device's `printf` and `assert`.

use fish_printf::{Arg, printf_c_locale};
use tilesim_isa::gpu::{Address, Reg, Space};
use tilesim_isa::number::{low_mask, sign_extend};

use super::Port;
use crate::gpu::events::Observer;
use crate::gpu::machine::{Access, Issue, Route};
use crate::printed::append;
use crate::{Fault, Kind};

/// For a string, and for a conversion's width or precision.
const MAX_LENGTH: u64 = 1 << 12;

/// Where the values of a format's conversions come from.
trait Arguments {
    fn next(&mut self, bytes: usize) -> Result<u64, Fault>;
    fn string(&mut self, address: u64) -> Result<String, Fault>;
}

struct InRegisters<I>(I);

impl<I: Iterator<Item = u64>> Arguments for InRegisters<I> {
    fn next(&mut self, _: usize) -> Result<u64, Fault> {
        self.0.next().ok_or_else(|| Fault::unsupported("a `printf` with too few arguments"))
    }

    fn string(&mut self, _: u64) -> Result<String, Fault> {
        Err(Fault::unsupported("a string among the arguments of `printf`"))
    }
}

/// One lane's, each aligned to its size.
struct InMemory<'p, 'a, O> {
    port: &'p mut Port<'a, O>,
    by: Access,
    lane: usize,
    address: u64,
}

impl<O: Observer> InMemory<'_, '_, O> {
    fn read(&mut self, address: u64, bytes: usize) -> Result<u64, Fault> {
        let generic = Address::new(Space::Generic, Reg::new(0, true), None);
        let mut word = [0; 8];
        let pointer = self.port.resolve(&generic, address, self.lane)?;
        self.port.read(self.by, pointer, &mut word[..bytes])?;
        Ok(u64::from_le_bytes(word))
    }
}

impl<O: Observer> Arguments for InMemory<'_, '_, O> {
    fn next(&mut self, bytes: usize) -> Result<u64, Fault> {
        let start = self.address.wrapping_add(self.address.wrapping_neg() % bytes as u64);
        self.address = start.wrapping_add(bytes as u64);
        self.read(start, bytes)
    }

    fn string(&mut self, address: u64) -> Result<String, Fault> {
        let mut bytes = Vec::new();
        for offset in (0..MAX_LENGTH).filter(|_| address != 0) {
            match self.read(address.wrapping_add(offset), 1)? {
                0 => break,
                byte => bytes.push(byte as u8),
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

pub fn print(
    format: &str,
    arguments: &[Reg],
    warp: &Issue,
    printed: &mut String,
) -> Result<(), Fault> {
    for lane in warp.lanes() {
        let values = arguments.iter().map(|&reg| warp.registers.get(reg, lane));
        let text = render(format, &mut InRegisters(values))?;
        append(printed, &text);
    }
    Ok(())
}

pub fn vprintf(
    operands: [Reg; 2],
    warp: &Issue,
    port: &mut Port<impl Observer>,
    printed: &mut String,
) -> Result<(), Fault> {
    for lane in warp.lanes() {
        let [format, address] = operands.map(|reg| warp.registers.get(reg, lane));
        let arguments = &mut InMemory {
            port,
            by: warp.access(Route::Generic).by_lanes(1 << lane),
            lane,
            address,
        };
        let text = render(&arguments.string(format)?, arguments)?;
        append(printed, &text);
    }
    Ok(())
}

pub fn assertion(
    operands: [Reg; 3],
    warp: &Issue,
    port: &mut Port<impl Observer>,
) -> Result<Fault, Fault> {
    let lane = warp.first_lane();
    let [condition, file, line] = operands.map(|reg| warp.registers.get(reg, lane));
    let mut memory =
        InMemory { port, by: warp.access(Route::Generic).by_lanes(1 << lane), lane, address: 0 };
    let (condition, file) = (memory.string(condition)?, memory.string(file)?);
    let fault =
        Fault::new(Kind::Assertion, format!("the assertion `{condition}` fails in lane {lane}"));
    Ok(fault.with_note(format!("it gives its place as {file}:{line}")))
}

fn render(format: &str, arguments: &mut impl Arguments) -> Result<String, Fault> {
    let unknown = || Fault::unsupported(format!("the `printf` format {format:?}"));
    let (mut text, mut rest) = (String::new(), format);
    while let Some((before, after)) = rest.split_once('%') {
        text.push_str(before);
        let sized = after.trim_start_matches(|c: char| c.is_ascii_digit() || " +-#.*".contains(c));
        // A sign that starts no conversion is printed as it stands.
        if !sized.starts_with(char::is_alphabetic) {
            text.push('%');
            rest = after.strip_prefix('%').unwrap_or(after);
            continue;
        }
        let bare = sized.trim_start_matches(['h', 'l', 'z']);
        let (flags, size) =
            (&after[..after.len() - sized.len()], &sized[..sized.len() - bare.len()]);
        let letter = bare.chars().next().filter(char::is_ascii).ok_or_else(unknown)?;
        let mut values = Vec::new();
        for _ in flags.matches('*') {
            values.push(Arg::SInt(
                i64::from(arguments.next(4)? as i32).clamp(-(MAX_LENGTH as i64), MAX_LENGTH as i64),
                32,
            ));
        }
        let bits: u32 = match size {
            "" => 32,
            "h" => 16,
            "hh" => 8,
            _ => 64,
        };
        let bytes = bits.max(32) as usize / 8;
        values.push(match letter {
            'd' | 'i' => {
                Arg::SInt(sign_extend(arguments.next(bytes)? & low_mask(bits), bits), bits as u8)
            }
            'u' | 'o' | 'x' | 'X' | 'c' => {
                Arg::UInt(arguments.next(bytes)? & low_mask(if letter == 'c' { 8 } else { bits }))
            }
            'p' => Arg::UInt(arguments.next(8)?),
            's' => Arg::String(arguments.next(8).and_then(|address| arguments.string(address))?),
            'e' | 'f' | 'g' | 'a' | 'E' | 'F' | 'G' | 'A' => {
                Arg::Float(f64::from_bits(arguments.next(8)?))
            }
            _ => return Err(unknown()),
        });
        if flags.split(|c: char| !c.is_ascii_digit()).any(|digits| digits.len() > 4) {
            return Err(unknown());
        }
        printf_c_locale(&mut text, &*format!("%{flags}{letter}"), &mut values)
            .map_err(|_| unknown())?;
        rest = &bare[1..];
    }
    Ok(text + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_as_c_does() {
        let arguments = [u32::MAX.into(), u64::MAX, 255, 1.5f64.to_bits(), f64::NAN.to_bits()];
        let printed =
            |format, values: &[u64]| render(format, &mut InRegisters(values.iter().copied())).ok();
        let text = printed("%d %llu %x%% %f %f\n", &arguments);
        assert_eq!(text.unwrap(), "-1 18446744073709551615 ff% 1.500000 nan\n");
        assert_eq!(printed("x % 2\n", &[]).unwrap(), "x % 2\n");
        let text = printed("%5d|%-3c|%*.2e|%hhd", &[1, 65, 9, 1234.5f64.to_bits(), 255]);
        assert_eq!(text.unwrap(), "    1|A  | 1.23e+03|-1");
        assert_eq!((printed("%n", &[1]), printed("%99999d", &[1])), (None, None));
    }
}
