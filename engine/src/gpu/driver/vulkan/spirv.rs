//! Compiles the shaders that use `mma.wgsl`.
//!
//! Vulkan lets a thread read and write its own elements of a cooperative matrix, and WGSL does not.
//! So one function is left empty there, and gets its body here, in SPIR-V.

use wgpu::naga::{back::spv, front::wgsl, valid};

const FUNCTION: &str = "multiply_fragments";

/// Words before the first instruction, and the one of them that holds the first unused id.
const HEADER: usize = 5;
const NEXT_ID: usize = 3;

const OP_NAME: u32 = 5;
const OP_TYPE_INT: u32 = 21;
const OP_CONSTANT: u32 = 43;
const OP_CONSTANT_NULL: u32 = 46;
const OP_FUNCTION: u32 = 54;
const OP_FUNCTION_END: u32 = 56;
const OP_COMPOSITE_CONSTRUCT: u32 = 80;
const OP_COMPOSITE_EXTRACT: u32 = 81;
const OP_COMPOSITE_INSERT: u32 = 82;
const OP_LABEL: u32 = 248;
const OP_RETURN_VALUE: u32 = 254;
const OP_TYPE_MATRIX: u32 = 4456;
const OP_MATRIX_MULTIPLY_ADD: u32 = 4459;
const SCOPE_SUBGROUP: u32 = 3;

/// For `a`, `b` and `c`: the columns, and the elements that a thread holds. Each has 16 rows.
const OPERANDS: [(u32, usize); 3] = [(16, 8), (8, 4), (8, 4)];

#[derive(Clone)]
struct Instruction {
    code: u32,
    operands: Vec<u32>,
}

/// The SPIR-V of `source`, if that has the function to fill in.
pub(in crate::gpu) fn spirv_with_mma(source: &str) -> Option<Vec<u32>> {
    source
        .contains(FUNCTION)
        .then(|| fill_in(&compile(source)).expect("the function is declared as in mma.wgsl"))
}

fn compile(source: &str) -> Vec<u32> {
    let module =
        wgsl::parse_str(source).unwrap_or_else(|it| panic!("{}", it.emit_to_string(source)));
    let info = valid::Validator::new(valid::ValidationFlags::all(), valid::Capabilities::all())
        .validate(&module)
        .unwrap_or_else(|it| panic!("{}", it.emit_to_string(source)));
    let options = spv::Options {
        lang_version: (1, 5),
        // For the names of functions.
        flags: spv::WriterFlags::DEBUG,
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    spv::write_vec(&module, &info, &options, None).expect("a valid module can be written")
}

fn fill_in(words: &[u32]) -> Option<Vec<u32>> {
    let mut all = parse(&words[HEADER..]);
    let is_its_name = |it: &&Instruction| {
        it.code == OP_NAME
            && bytemuck::cast_slice(&it.operands[1..]).starts_with(FUNCTION.as_bytes())
    };
    let function = all.iter().find(is_its_name)?.operands[0];
    let is_unsigned = |it: &&Instruction| it.code == OP_TYPE_INT && it.operands[1..] == [32, 0];
    let unsigned = all.iter().find(is_unsigned)?.operands[0];
    all.retain(|it| it.code != OP_NAME);

    let next = |from: usize, code: u32| (from..all.len()).find(|&at| all[at].code == code);
    let start = all
        .iter()
        .position(|it| it.code == OP_FUNCTION && it.operands[1] == function)?;
    let (first_function, label) = (next(0, OP_FUNCTION)?, next(start, OP_LABEL)?);
    let end = next(label, OP_FUNCTION_END)?;
    let mut writer = Writer {
        next_id: words[NEXT_ID],
        unsigned,
        globals: Vec::new(),
        body: Vec::new(),
    };
    writer.multiply_add(all[start].operands[0], &all[start + 1..label]);
    all.splice(label + 1..end, writer.body);
    all.splice(first_function..first_function, writer.globals);

    let mut filled = words[..HEADER].to_vec();
    filled[NEXT_ID] = writer.next_id;
    for Instruction { code, operands } in all {
        filled.push((operands.len() as u32 + 1) << 16 | code);
        filled.extend(operands);
    }
    Some(filled)
}

fn parse(mut words: &[u32]) -> Vec<Instruction> {
    let mut all = Vec::new();
    while let Some(first) = words.first() {
        let (own, rest) = words.split_at((first >> 16) as usize);
        all.push(Instruction {
            code: first & 0xffff,
            operands: own[1..].to_vec(),
        });
        words = rest;
    }
    all
}

struct Writer {
    next_id: u32,
    /// The type `u32`.
    unsigned: u32,
    /// New types and constants.
    globals: Vec<Instruction>,
    body: Vec<Instruction>,
}

impl Writer {
    /// The body of a function that takes the elements of its matrices as `parameters`.
    fn multiply_add(&mut self, returned: u32, mut parameters: &[Instruction]) {
        let (mut matrices, mut kind, mut scalar) = (Vec::new(), 0, 0);
        for (role, (columns, count)) in (0..).zip(OPERANDS) {
            let elements;
            (elements, parameters) = parameters.split_at(count);
            scalar = elements[0].operands[0];
            kind = self.matrix_type(scalar, columns, role);
            let mut matrix = self.global(OP_CONSTANT_NULL, kind, &[]);
            for (index, element) in (0..).zip(elements) {
                matrix = self.compute(
                    OP_COMPOSITE_INSERT,
                    kind,
                    &[element.operands[1], matrix, index],
                );
            }
            matrices.push(matrix);
        }
        // The sum has the type of the last operand.
        let sum = self.compute(OP_MATRIX_MULTIPLY_ADD, kind, &matrices);
        let elements =
            [0, 1, 2, 3].map(|index| self.compute(OP_COMPOSITE_EXTRACT, scalar, &[sum, index]));
        let result = self.compute(OP_COMPOSITE_CONSTRUCT, returned, &elements);
        self.body.push(Instruction {
            code: OP_RETURN_VALUE,
            operands: vec![result],
        });
    }

    fn matrix_type(&mut self, scalar: u32, columns: u32, role: u32) -> u32 {
        let shape = [SCOPE_SUBGROUP, 16, columns, role]
            .map(|value| self.global(OP_CONSTANT, self.unsigned, &[value]));
        let id = self.new_id();
        let operands = [&[id, scalar], &shape[..]].concat();
        self.globals.push(Instruction {
            code: OP_TYPE_MATRIX,
            operands,
        });
        id
    }

    fn global(&mut self, code: u32, kind: u32, operands: &[u32]) -> u32 {
        let id = self.new_id();
        let operands = [&[kind, id], operands].concat();
        self.globals.push(Instruction { code, operands });
        id
    }

    fn compute(&mut self, code: u32, kind: u32, operands: &[u32]) -> u32 {
        let id = self.new_id();
        let operands = [&[kind, id], operands].concat();
        self.body.push(Instruction { code, operands });
        id
    }

    fn new_id(&mut self) -> u32 {
        self.next_id += 1;
        self.next_id - 1
    }
}
