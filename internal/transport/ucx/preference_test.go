package ucx

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
)

func TestTheOrderOfTransports(t *testing.T) {
	const mlx5, soft = "dc_mlx5 rc_mlx5 rc_verbs ud_mlx5 ud_verbs", "rc_verbs ud_verbs"
	t.Setenv("UCX_TLS", "")
	for _, c := range []struct {
		transports, devices, have string
		gaudi, off                bool
		want                      string
	}{
		{have: mlx5, want: "[ib tcp]"},
		{have: mlx5, gaudi: true, want: "[rc_verbs,ud_mlx5,ud_verbs rc_mlx5,ud_mlx5,ud_verbs tcp]"},
		{have: soft, gaudi: true, want: "[rc_verbs,ud_verbs tcp]"},
		{gaudi: true, want: "[tcp]"},
		{have: mlx5, gaudi: true, off: true, want: "[ib tcp]"},
		{transports: "tcp DC rc_x ud_x dc_mlx5", have: mlx5, gaudi: true, want: "[tcp dc_mlx5,ud_mlx5 rc_mlx5,ud_mlx5]"},
		{transports: "rc", have: soft, want: "[rc_verbs,ud_verbs]"},
		{transports: "srd dc", have: soft, want: "has any of the UCX transports srd, dc_mlx5; found: rc_verbs, ud_verbs"},
		{transports: "srd tcp", devices: "mlx5_0", have: mlx5, want: "found: dc_mlx5"},
		{transports: "rc", want: "found: none"},
		{transports: "tcp", devices: "mlx5_0", want: "need one of"},
		{transports: "ud cuda", want: "need one of"},
		{transports: "rc sm", want: `"sm" is not one of rc_mlx5`},
	} {
		p := Preference{Transports: strings.Fields(c.transports), Devices: strings.Fields(c.devices), NoGaudiOrder: c.off}
		choices, err := p.choices(func() []string { return strings.Fields(c.have) }, func() bool { return c.gaudi })
		var lists []string
		for _, choice := range choices {
			lists = append(lists, choice.Transports)
		}
		if got := fmt.Sprint(lists, cmp.Or(p.Check(), err)); !strings.Contains(got, c.want) {
			t.Errorf("%+v gave %s", c, got)
		}
	}
}
