// The polynomials in this file are minimax fits, each good to 5e-8.
fn erf_f32(x: f32) -> f32 {
    let z = x * x;
    let rest = -0.0267789082 + z * (0.00501196182 - z * 0.00060903551);
    let near = x + x * (0.12837915 + z * (-0.376125233 + z * (0.112821408 + z * rest)));
    let a = min(abs(x), 4.0);
    let bend = -0.938841019 + a * (-0.131443057 + a * (0.0224759302 - a * 0.00180563908));
    let far = 1.0 - exp2(-0.00270879744 + a * (-1.61609401 + a * bend));
    return select(select(copysign_f32(far, x), near, z < 0.81), x, isnan_f32(x));
}

fn erfc_f32(x: f32) -> f32 {
    let a = min(abs(x), 9.38);
    let t = 2.0 / (2.0 + a);
    let u = t - 0.5;
    let rest = -0.1718662 + u * (-0.103013601 + u * (0.0953257742 + u * (0.0484098894 - u * 0.0591938837)));
    let scaled = t * (0.510791372 + u * (0.687160966 + u * (0.558939164 + u * (0.145741454 + u * rest))));
    let high = leading_digits(a);
    let tail = scaled * exp_of_sum(-high * high, (high - a) * (high + a));
    return select(select(tail, 2.0 - tail, x < 0.0), x, isnan_f32(x));
}

// Half the work of erf, since only its absolute error is small. A NaN gives any number.
fn normal_cdf_f32(x: f32) -> f32 {
    let a = min(abs(x), 16.0);
    let rest = -1.91704341e-4 + a * (-1.61293516e-4 + a * (3.37377496e-5 - a * 2.3349437e-6));
    let slope = -1.151106 + a * (-0.459198296 + a * (-0.0525336154 + a * (0.00712686637 + a * rest)));
    let tail = exp2(a * slope - 1.0);
    return select(tail, 1.0 - tail, x > 0.0);
}
