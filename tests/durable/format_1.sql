BEGIN TRANSACTION;
CREATE TABLE tasc_format (version INTEGER NOT NULL);
INSERT INTO "tasc_format" VALUES(1);
CREATE TABLE tasc_job (
    id TEXT PRIMARY KEY, namespace TEXT NOT NULL, pool TEXT NOT NULL, handler TEXT,
    status TEXT NOT NULL, priority INTEGER NOT NULL, due DOUBLE PRECISION NOT NULL,
    first_due DOUBLE PRECISION NOT NULL, deadline DOUBLE PRECISION,
    claim INTEGER NOT NULL DEFAULT 0, owner TEXT, outcome TEXT, ended DOUBLE PRECISION,
    attempts INTEGER NOT NULL DEFAULT 0, error TEXT, own_attempts INTEGER, own_error TEXT,
    lost INTEGER NOT NULL DEFAULT 0, suspect INTEGER NOT NULL DEFAULT 0,
    grp TEXT, on_error TEXT, undo INTEGER NOT NULL, doubt INTEGER NOT NULL DEFAULT 0,
    abandoned TEXT NOT NULL DEFAULT '', abandoned_until DOUBLE PRECISION, unknown INTEGER,
    reason TEXT, unsettled INTEGER, retention DOUBLE PRECISION, purge_at DOUBLE PRECISION,
    history TEXT NOT NULL, options TEXT, takes TEXT, args TEXT, result TEXT
);
INSERT INTO "tasc_job" VALUES('01a2b733-d8bb-79c6-85fb-194be61f71b2','"tasc"','p','echo','success',0,1735689600.0,1735689600.0,NULL,2,NULL,'success',1735689600.0,1,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,604800.0,1736294400.0,'waiting@1735689600.0 doing@1735689600.0 success@1735689600.0',NULL,NULL,'[[{"dataclass":["Order",{"id":1,"item":"teapot"}]}]]','{"dataclass":["Order",{"id":1,"item":"teapot"}]}');
INSERT INTO "tasc_job" VALUES('01a2b733-d8c4-79c6-85fb-194be61f71b3','"tasc"','p','fail','error',0,1735689600.0,1735689600.0,NULL,2,NULL,'error',1735689600.0,1,'["tasc.NoRetry","out of stock","Traceback (most recent call last):\n  File \"shop.py\", line 9, in refuse\n    def refuse(*_): raise tasc.NoRetry(\"out of stock\")\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\ntasc.jobs.next_attempt.NoRetry: out of stock\n"]',NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,604800.0,1736294400.0,'waiting@1735689600.0 doing@1735689600.0 error@1735689600.0',NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d8cb-79c6-85fb-194be61f71b4','"tasc"','p','echo','delayed',2,1735693200.0,1735693200.0,1735696800.0,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'delayed@1735689600.0',NULL,NULL,'[[],{"dict":{"value":"delayed"}}]',NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d8dc-79c6-85fb-194be61f71b5','"tasc"','p','note','blocked',0,1735689600.0,1735689600.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,604800.0,NULL,'queued@1735689600.0 blocked@1735689600.0',NULL,'[[0,"01a2b733-d8cb-79c6-85fb-194be61f71b4"]]','[[null]]',NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d8e6-79c6-85fb-194be61f71b6','"tasc"','p','succeed_on','retrying',0,1735689660.0,1735689600.0,NULL,2,NULL,NULL,NULL,1,'["ValueError","out of stock","Traceback (most recent call last):\n  File \"tests/jobs/kit.py\", line 61, in succeed_on\n    fail()\n  File \"tests/jobs/kit.py\", line 41, in fail\n    raise ValueError(\"out of stock\")\nValueError: out of stock\n"]',NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'waiting@1735689600.0 doing@1735689600.0 retrying@1735689600.0','{"backoff":60.0,"doubt_on":["OSError"],"max_backoff":3600.0,"reschedule_if":"echo","retries":1,"retry_on":["ValueError"],"timeout":60.0,"undo_retries":1}',NULL,'[[2]]',NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d8ed-79c6-85fb-194be61f71b7','"tasc"','p',NULL,'undo_failed',0,1735689600.0,1735689600.0,NULL,0,NULL,'undo_failed',1735689600.0,0,NULL,NULL,NULL,0,0,'01a2b733-d8ed-79c6-85fb-194be61f71b7','undo',0,0,'',NULL,NULL,'01a2b733-d8ee-79c6-85fb-194be61f71b9',NULL,NULL,NULL,'open@1735689600.0 undoing@1735689600.0 undo_failed@1735689600.0',NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d8ed-79c6-85fb-194be61f71b8','"tasc"','p','echo','undo_failed',2000000000,1735689600.0,1735689600.0,NULL,4,NULL,'success',1735689600.0,1,'["ValueError","out of stock","Traceback (most recent call last):\n  File \"tests/durable/stage.py\", line 29, in fail_until_noted\n    fail()\n  File \"tests/jobs/kit.py\", line 41, in fail\n    raise ValueError(\"out of stock\")\nValueError: out of stock\n"]',1,NULL,0,0,'01a2b733-d8ed-79c6-85fb-194be61f71b7',NULL,1,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'waiting@1735689600.0 doing@1735689600.0 success@1735689600.0 undoing@1735689600.0 doing@1735689600.0 undo_failed@1735689600.0','{"undo":"fail_until_noted"}',NULL,'[["resumed"]]','"resumed"');
INSERT INTO "tasc_job" VALUES('01a2b733-d8ee-79c6-85fb-194be61f71b9','"tasc"','p','fail','error',0,1735689600.0,1735689600.0,NULL,2,NULL,'error',1735689600.0,1,'["tasc.NoRetry","out of stock","Traceback (most recent call last):\n  File \"shop.py\", line 9, in refuse\n    def refuse(*_): raise tasc.NoRetry(\"out of stock\")\n                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\ntasc.jobs.next_attempt.NoRetry: out of stock\n"]',NULL,NULL,0,0,'01a2b733-d8ed-79c6-85fb-194be61f71b7',NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'queued@1735689600.0 blocked@1735689600.0 waiting@1735689600.0 doing@1735689600.0 error@1735689600.0',NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d900-79c6-85fb-194be61f71ba','"tasc"','p',NULL,'open',0,1735689600.0,1735689600.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,'01a2b733-d900-79c6-85fb-194be61f71ba','undo',0,0,'',NULL,NULL,NULL,NULL,604800.0,NULL,'open@1735689600.0',NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d900-79c6-85fb-194be61f71bb','"tasc"','p','echo','success',0,1735689600.0,1735689600.0,NULL,2,NULL,'success',1735689600.0,1,NULL,NULL,NULL,0,0,'01a2b733-d900-79c6-85fb-194be61f71ba',NULL,1,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'waiting@1735689600.0 doing@1735689600.0 success@1735689600.0','{"undo":"note"}',NULL,'[["first"]]','"first"');
INSERT INTO "tasc_job" VALUES('01a2b733-d900-79c6-85fb-194be61f71bc','"tasc"','p','work','doing',0,1735689600.0,1735689600.0,NULL,1,'c491ee6ef76159',NULL,NULL,1,NULL,NULL,NULL,0,0,'01a2b733-d900-79c6-85fb-194be61f71ba',NULL,2,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'queued@1735689600.0 blocked@1735689600.0 waiting@1735689600.0 doing@1735689600.0','{"undo":"note","undo_unknown":"note"}',NULL,'[[5,"lost"]]',NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d900-79c6-85fb-194be61f71bd','"tasc"','p','fail','blocked',0,1735689600.0,1735689600.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,'01a2b733-d900-79c6-85fb-194be61f71ba',NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'queued@1735689600.0 blocked@1735689600.0',NULL,NULL,NULL,NULL);
INSERT INTO "tasc_job" VALUES('01a2b733-d91b-79c6-85fb-194be61f71be','"tasc"','paused','echo','waiting',0,1735689600.0,1735689600.0,NULL,0,NULL,NULL,NULL,0,NULL,NULL,NULL,0,0,NULL,NULL,0,0,'',NULL,NULL,NULL,NULL,NULL,NULL,'waiting@1735689600.0',NULL,NULL,NULL,NULL);
CREATE TABLE tasc_job_edge (
    parent TEXT NOT NULL, child TEXT NOT NULL, must_succeed INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (parent, child)
);
INSERT INTO "tasc_job_edge" VALUES('01a2b733-d8cb-79c6-85fb-194be61f71b4','01a2b733-d8dc-79c6-85fb-194be61f71b5',1,'open');
INSERT INTO "tasc_job_edge" VALUES('01a2b733-d8ed-79c6-85fb-194be61f71b8','01a2b733-d8ee-79c6-85fb-194be61f71b9',1,'met');
INSERT INTO "tasc_job_edge" VALUES('01a2b733-d900-79c6-85fb-194be61f71bb','01a2b733-d900-79c6-85fb-194be61f71bc',1,'met');
INSERT INTO "tasc_job_edge" VALUES('01a2b733-d900-79c6-85fb-194be61f71bc','01a2b733-d900-79c6-85fb-194be61f71bd',1,'open');
CREATE TABLE tasc_job_format (version INTEGER NOT NULL, oldest INTEGER NOT NULL);
INSERT INTO "tasc_job_format" VALUES(1,1);
CREATE TABLE tasc_job_key (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL,
    PRIMARY KEY (namespace, pool, key)
);
INSERT INTO "tasc_job_key" VALUES('"tasc"','p','"success"','01a2b733-d8bb-79c6-85fb-194be61f71b2');
INSERT INTO "tasc_job_key" VALUES('"tasc"','p','"error"','01a2b733-d8c4-79c6-85fb-194be61f71b3');
INSERT INTO "tasc_job_key" VALUES('"tasc"','p','"delayed"','01a2b733-d8cb-79c6-85fb-194be61f71b4');
INSERT INTO "tasc_job_key" VALUES('"tasc"','p','"blocked"','01a2b733-d8dc-79c6-85fb-194be61f71b5');
INSERT INTO "tasc_job_key" VALUES('"tasc"','p','"retrying"','01a2b733-d8e6-79c6-85fb-194be61f71b6');
INSERT INTO "tasc_job_key" VALUES('"tasc"','p','group "undo_failed"','01a2b733-d8ed-79c6-85fb-194be61f71b7');
INSERT INTO "tasc_job_key" VALUES('"tasc"','p','group "running"','01a2b733-d900-79c6-85fb-194be61f71ba');
CREATE TABLE tasc_job_pool (
    namespace TEXT NOT NULL, pool TEXT NOT NULL, paused INTEGER NOT NULL DEFAULT 0,
    cluster_size INTEGER, rate DOUBLE PRECISION, burst DOUBLE PRECISION,
    tokens DOUBLE PRECISION, filled DOUBLE PRECISION,
    keep DOUBLE PRECISION, retention DOUBLE PRECISION,
    PRIMARY KEY (namespace, pool)
);
INSERT INTO "tasc_job_pool" VALUES('"tasc"','p',0,20,1000.0,100.0,92.0,1735689600.0,86400.0,NULL);
INSERT INTO "tasc_job_pool" VALUES('"tasc"','paused',1,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE tasc_log (
        namespace TEXT NOT NULL, rev BIGINT NOT NULL, written BIGINT NOT NULL,
        token TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (namespace, rev));
INSERT INTO "tasc_log" VALUES('"tasc"',1,42,'620c5ece805894','[["c491ee6ef76159\tsession",0,"old",null]]');
CREATE TABLE tasc_record (
        namespace TEXT NOT NULL, key TEXT NOT NULL, version BIGINT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (namespace, key));
INSERT INTO "tasc_record" VALUES('"tasc"','c491ee6ef76159	session',1,'old');
CREATE TABLE tasc_session (
        namespace TEXT NOT NULL, id TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL,
        cursor BIGINT NOT NULL, holds_lock BOOLEAN NOT NULL,
        PRIMARY KEY (namespace, id));
INSERT INTO "tasc_session" VALUES('"tasc"','c491ee6ef76159',1.79836996293201184277e+09,1,1);
CREATE INDEX tasc_job_ready ON tasc_job (namespace, pool, suspect, priority DESC, due, id) WHERE status = 'waiting';
CREATE INDEX tasc_job_timed ON tasc_job (namespace, due) WHERE (status = 'delayed' OR status = 'retrying' OR status = 'reschedule');
CREATE INDEX tasc_job_held ON tasc_job (namespace, pool, owner) WHERE status = 'doing';
CREATE INDEX tasc_job_blocked ON tasc_job (namespace, pool) WHERE status = 'blocked';
CREATE INDEX tasc_job_deadline ON tasc_job (namespace, deadline) WHERE deadline IS NOT NULL AND outcome IS NULL AND status <> 'doing';
CREATE INDEX tasc_job_unsettled ON tasc_job (namespace, unsettled) WHERE unsettled IS NOT NULL;
CREATE INDEX tasc_job_member ON tasc_job (grp, status) WHERE grp IS NOT NULL;
CREATE INDEX tasc_job_owed ON tasc_job (grp, id) WHERE undo > 0 AND status IN ('success', 'error', 'cancelled', 'undoing')
    AND (result IS NOT NULL OR (undo = 2 AND (doubt = 1 OR abandoned <> '')));
CREATE INDEX tasc_job_failed ON tasc_job (namespace, status, id) WHERE status = 'error' OR status = 'undo_failed';
CREATE INDEX tasc_job_ended ON tasc_job (namespace, purge_at) WHERE purge_at IS NOT NULL;
CREATE INDEX tasc_job_edge_child ON tasc_job_edge (child, state);
CREATE INDEX tasc_job_key_job ON tasc_job_key (job);
COMMIT;
