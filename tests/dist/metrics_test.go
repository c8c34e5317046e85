package dist

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/proto"
)

func TestPromtoolAcceptsTheAlerts(t *testing.T) {
	run(t, exec.Command("promtool", "check", "rules", root+"/deploy/alerts.yaml"))
	run(t, exec.Command("promtool", "test", "rules", "testdata/alerts_test.yaml"))
}

// A real Prometheus scrapes a secured node by the config in the archive.
func TestTheDashboardAndAlertsUseWhatANodeExports(t *testing.T) {
	s := testutil.NewSecrets(t)
	scraper := s.Add("prometheus", auth.ReadOnly, "")
	node := testutil.Shm.Serve(t, "--secrets", s.Dir, "--data-dir", t.TempDir())
	_, err := control.Call(testutil.As(t, s.Admin()), node.Addr, proto.NodeClient.Admin,
		&proto.AdminCommand{Action: proto.AdminCommand_ACTION_SET_POLICY, Policy: &proto.PolicyChange{Prefix: []byte("p/"), QuotaBytes: new(int64(1 << 20))}})
	must(t, err)
	config := strings.NewReplacer(`"node1:7400", "node2:7400", "node3:7400"`, `"`+node.Addr+`"`, "15s", "200ms").Replace(read(t, "deploy/prometheus.yaml"))
	for name, text := range map[string]string{"prometheus.yaml": config, "alerts.yaml": read(t, "deploy/alerts.yaml"), "prometheus.token": scraper.Token} {
		must(t, os.WriteFile(s.Path(name), []byte(text), 0o600))
	}
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, free.Close())
	prometheus := testutil.Spawn(t, exec.Command("prometheus", "--config.file", s.Path("prometheus.yaml"), "--storage.tsdb.path", t.TempDir(), "--web.listen-address", free.Addr().String()))
	testutil.Await(t, "Prometheus", func() bool { return strings.Contains(prometheus.Log(), "Server is ready") })
	web := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	awaitData := func(query string) {
		testutil.Await(t, "data for "+query, func() bool {
			response, err := web.Get(fmt.Sprintf("http://%s/api/v1/query?query=%s", free.Addr(), url.QueryEscape(query)))
			must(t, err)
			defer response.Body.Close()
			body, _ := io.ReadAll(response.Body)
			time.Sleep(10 * time.Millisecond)
			return strings.Contains(string(body), `"value"`)
		})
	}
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	must(t, json.Unmarshal([]byte(read(t, "deploy/grafana.json")), &dashboard))
	if len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard is empty")
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			awaitData(strings.NewReplacer("$job", "remotedram", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	for _, name := range regexp.MustCompile(`remotedram_\w+`).FindAllString(read(t, "deploy/alerts.yaml")+read(t, "docs/monitoring.md"), -1) {
		awaitData(`{__name__=~"` + name + `.*"}`)
	}
	_, page := testutil.Page(t, nil, scraper, node.Addr, "/metrics")
	lint := exec.Command("promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(page)
	run(t, lint)
}
