//! Which registers and constants fit an instruction's type (9.4).

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Predicate,
    Bits,
    Integer,
    Float,
    /// `f16x2`, the one packed type that a register can have.
    HalfPair,
    /// A format that only untyped registers hold.
    Alternate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Type {
    pub class: Class,
    pub bits: u32,
}

impl Type {
    pub fn named(name: &str) -> Option<Type> {
        let (element, lanes) = name.split_once('x').unwrap_or((name, "1"));
        let (class, bits) = match element {
            "pred" => (Class::Predicate, 1),
            "f16" if lanes == "2" => return Some(Type { class: Class::HalfPair, bits: 32 }),
            "f16" | "f32" | "f64" => (Class::Float, element[1..].parse().ok()?),
            "bf16" => (Class::Alternate, 16),
            "tf32" => (Class::Alternate, 32),
            "e2m1" => (Class::Alternate, 4),
            "e4m3" | "e5m2" | "e3m2" | "e2m3" | "e2m1p4" | "ue8m0" | "ue4m3" | "s2f6" => {
                (Class::Alternate, 8)
            }
            _ => match element.split_at_checked(1)? {
                ("b", bits) => (Class::Bits, bits.parse::<u16>().ok()?),
                ("u" | "s", bits) => (Class::Integer, bits.parse().ok()?),
                _ => return None,
            },
        };
        let lanes = lanes.split('_').next()?.parse::<u8>().ok()?;
        let class = if lanes == 1 { class } else { Class::Alternate };
        Some(Type { class, bits: u32::from(bits) * u32::from(lanes) })
    }

    pub fn takes_register(self, own: Type, may_be_wider: bool) -> bool {
        use Class::*;
        let is_as_wide = own.bits == self.bits;
        let is_wide_enough = is_as_wide || may_be_wider && own.bits > self.bits;
        match (self.class, own.class) {
            // So it is in `ptxas`.
            (Predicate, HalfPair) => true,
            (Predicate, _) | (_, Predicate) => self == own,
            (Bits, _) | (_, Bits) | (Integer, Integer | HalfPair) | (Alternate, HalfPair) => {
                is_wide_enough
            }
            _ => self == own,
        }
    }

    pub fn takes_integer(self) -> bool {
        matches!(self.class, Class::Predicate | Class::Bits | Class::Integer)
    }

    pub fn takes_float(self, bits: u32) -> bool {
        match self.class {
            Class::Float => self.bits >= 32,
            class => class == Class::Bits && self.bits == bits,
        }
    }

    /// The types of the registers that it takes.
    pub fn registers(self) -> String {
        let bits = self.bits;
        match self.class {
            Class::Predicate => "`.pred`".into(),
            Class::Bits => format!("{bits} bits"),
            Class::Integer => format!("`.b{bits}`, `.u{bits}` or `.s{bits}`"),
            Class::Float => format!("`.b{bits}` or `.f{bits}`"),
            Class::HalfPair => "`.b32` or `.f16x2`".into(),
            Class::Alternate => format!("`.b{bits}`"),
        }
    }
}
