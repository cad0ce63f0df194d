//! Wraps lines of PTX into a Mosaic GPU module, each on a source line of its own.

use serde_json::json;
use tilesim::{Buffers, Error, Finding, Kernel, Options, Report};

/// The text may use `%r0` to `%r15`, `%p0` to `%p3` and `%d0` to `%d3`, and these inputs.
const NAMES: [(&str, &str); 4] =
    [("INPUT", "$0"), ("OUTPUT", "$1"), ("SHARED", "$2"), ("THREAD", "%tid.x")];

/// Stores `%r0` at the thread's place in the output.
pub const STORE_R0: &str =
    "mad.lo.u32 %r15, %ctaid.x, %ntid.x, THREAD; mad.wide.u32 %d3, %r15, 4, OUTPUT;
    st.global.u32 [%d3], %r0;";

pub struct Ptx {
    /// Inline assemblies, of which number `i` is on line `i + 1` of `kernel.py`.
    pub lines: Vec<String>,
    pub target: &'static str,
    pub blocks: u32,
    pub cluster: u32,
    pub threads: u32,
    /// The size of `SHARED`, which is the first half of shared memory.
    pub shared_words: u32,
    pub input: Vec<u32>,
    pub output_words_per_thread: u32,
    pub options: Options,
}

impl Ptx {
    pub fn new(lines: &[&str]) -> Ptx {
        let lines = lines.iter().map(|line| line.replace("STORE_R0", STORE_R0)).collect();
        Ptx {
            lines,
            target: "b200",
            blocks: 1,
            cluster: 1,
            threads: 32,
            shared_words: 128,
            input: vec![0],
            output_words_per_thread: 1,
            options: Options::default(),
        }
    }

    pub fn threads(self, threads: u32) -> Ptx {
        Ptx { threads, ..self }
    }

    pub fn blocks(self, blocks: u32, cluster: u32) -> Ptx {
        Ptx { blocks, cluster, ..self }
    }

    pub fn strict(mut self) -> Ptx {
        self.options.strict = true;
        self
    }

    /// The output starts as zeros.
    pub fn run(&self) -> Result<Vec<u32>, Error> {
        self.run_into(&mut Report::default())
    }

    pub fn run_into(&self, report: &mut Report) -> Result<Vec<u32>, Error> {
        let words = |count: usize| json!({"dtype": "uint32", "shape": [count]});
        let count = (self.blocks * self.threads * self.output_words_per_thread) as usize;
        let launch = json!({
            "target": self.target,
            "name": "kernel",
            "module": self.module(),
            "inputs": [words(self.input.len()), words(count)],
            "outputs": [words(count)],
            "aliases": [[1, 0]],
        });
        let kernel = Kernel::lower(serde_json::from_value(launch).unwrap())?;
        let input: Vec<u8> = self.input.iter().flat_map(|word| word.to_le_bytes()).collect();
        let mut output = vec![0; 4 * count];
        let buffers = Buffers { inputs: vec![&input, &[]], outputs: vec![&mut output] };
        kernel.run(buffers, &self.options, report)?;
        Ok(output.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }

    /// The kind, the line and the message of the finding that stops the kernel.
    pub fn finding(&self) -> (String, u32, String) {
        match self.run() {
            Err(Error::Finding(finding)) => {
                let Finding { kind, at, message, .. } = *finding;
                (kind.to_string(), at.site.line, message)
            }
            other => panic!("expected a finding, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn assert_finding(&self, kind: &str, line: u32, part_of_message: &str) {
        let (found_kind, found_line, message) = self.finding();
        assert_eq!((found_kind.as_str(), found_line), (kind, line), "{message}");
        assert!(message.contains(part_of_message), "{message}");
    }

    fn module(&self) -> String {
        let Ptx { blocks, cluster, threads, shared_words, .. } = self;
        let shared = "#gpu.address_space<workgroup>";
        let assembly = |(index, line): (usize, &String)| {
            let text = NAMES.iter().fold(line.replace('\n', " "), |text, (name, register)| {
                text.replace(name, register)
            });
            format!(
                r#""llvm.inline_asm"(%input, %output, %shared) <{{asm_string = "{{ .reg .b32 %r<16>; .reg .pred %p<4>; .reg .b64 %d<4>; {text} }}", constraints = "l,l,r"}}> : () -> () loc("kernel.py":{}:0)
                "#,
                index + 1
            )
        };
        let body: String = self.lines.iter().enumerate().map(assembly).collect();
        let constant = |name, value, ty| {
            format!(r#"%{name} = "arith.constant"() <{{value = {value} : {ty}}}> : () -> {ty}"#)
        };
        let constants = [
            ("zero", 0),
            ("one", 1),
            ("blocks", *blocks),
            ("cluster", *cluster),
            ("threads", *threads),
            ("bytes", 8 * shared_words),
        ];
        let constants = constants.map(|(name, value)| constant(name, value, "index")).join("\n");
        format!(
            r#""builtin.module"() ({{ "func.func"() <{{sym_name = "kernel"}}> ({{
            ^bb0(%stream: !llvm.ptr, %table: !llvm.ptr):
              {constants}
              %input = "llvm.load"(%table) : () -> !llvm.ptr
              %entry = "llvm.getelementptr"(%table) <{{elem_type = !llvm.ptr, rawConstantIndices = array<i32: 2>}}> : () -> !llvm.ptr
              %output = "llvm.load"(%entry) : () -> !llvm.ptr
              "gpu.launch"(%blocks, %one, %one, %threads, %one, %one, %cluster, %one, %one, %bytes)
                  <{{operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1>}}> ({{
                %all = "gpu.dynamic_shared_memory"() : () -> memref<?xi8, {shared}>
                %view = "memref.view"(%all, %zero) : () -> memref<{shared_words}xi32, {shared}>
                %shared = "memref.extract_aligned_pointer_as_index"(%view) : () -> index
                {body}
                "gpu.terminator"() : () -> ()
              }}) : () -> ()
              "func.return"() : () -> ()
            }}) : () -> () }}) : () -> ()"#
        )
    }
}
